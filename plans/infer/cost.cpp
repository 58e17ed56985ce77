#include <tessera/plans/infer/choice.h>
#include <tessera/plans/infer/pairs.h>

namespace tessera::detail {

PlanCost cost_of_choice(const ModuleTrace& trace, const PlanChoice& choice, int64_t degree) {
  PlanCost cost;
  const auto shard_of = [&](ValueId id) {
    const auto found = choice.weights.find(id);
    return found != choice.weights.end() ? std::get_if<Shard>(&found->second.placement) : nullptr;
  };
  for (ValueId id = 0; id < trace.parameters; ++id) {
    const auto& value = trace.values[id];
    const auto* shard = shard_of(id);
    cost.weight_bytes += value.bytes();
    cost.rank_weight_bytes +=
        shard != nullptr ? largest_shard_bytes(value, *shard, degree) : value.bytes();
  }
  const auto add = [&](int64_t collectives, ValueId id) {
    cost.collectives += collectives;
    cost.collective_bytes += collectives * trace.values[id].bytes();
  };
  // A sum that ends sharded is reduce-scattered, and its gradient is all-gathered.
  const auto to_reduce = [](const Placement& placement) {
    return std::holds_alternative<Partial>(placement) ? 0
           : std::holds_alternative<Shard>(placement) ? 2
                                                      : 1;
  };
  std::optional<ValueId> shared_input;
  for (const auto& op : trace.ops) {
    if (!op.use || !choice.weights.contains(op.use->parameter)) {
      continue;
    }
    const auto& weight = choice.weights.at(op.use->parameter);
    const auto* shard = shard_of(op.use->parameter);
    const bool has_gradient = trace.values[op.use->input].has_gradient;
    if (shard != nullptr && shard->dim == op.use->row_dim) {
      add(to_reduce(weight.summed.value_or(Replicate())), op.results[0]);
      add(weight.is_lone_row && has_gradient ? 1 : 0, op.use->input);
      shared_input.reset();
    } else {
      const ValueId input = trace.before_views(op.use->input);
      if (has_gradient && std::exchange(shared_input, input) != input) {
        add(choice.shards_sequence ? 2 : 1, op.use->input);
      }
      add(weight.sharded ? 1 : 0, op.results[0]);
    }
  }
  for (const auto& [call, placement] : choice.entrances) {
    add(to_reduce(placement), call->input.value());
  }
  return cost;
}

}  // namespace tessera::detail
