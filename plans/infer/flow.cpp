#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/plans/infer/flow.h>
#include <tessera/plans/infer/rule_steps.h>

// A flow is found in two passes. The first goes backward, and asks of each op how its operands must
// be sharded for its result to be. It ends at weights. The second goes forward from those weights
// with the real solver, and checks every op that the shards reach.
//
// Both use as many ranks as the sharded dim has units. So what holds for them holds on any mesh,
// and the owners that arrive at a weight show its heads and its fused blocks.
namespace tessera::detail {
namespace {

using Verdict = Flow::Verdict;

class FlowFinder {
 public:
  FlowFinder(const ModuleTrace& trace, const Shardings& taken, int64_t size, int64_t unit)
      : trace_(trace),
        taken_(taken),
        parts_(size / unit),
        is_balanced_(unit > 1),
        owners_(Owners::chunked(size, parts_, {.unit = unit})) {}

  void want(ValueId value, int64_t dim) { want(value, AxisState::cut(dim, owners_)); }
  void visit(OpId op) { to_check_.insert(op); }

  Flow run() {
    while (!to_pull_.empty() && flows()) {
      pull(to_pull_.extract(std::prev(to_pull_.end())).value());
    }
    for (auto tensor = reached_.begin(); tensor != reached_.end() && flows(); ++tensor) {
      const auto state = wanted_for(*tensor);
      require(state && place(*tensor, *state));
    }
    require(flow_.has_column);
    while (!to_check_.empty() && flows()) {
      check(to_check_.extract(to_check_.begin()).value());
    }
    return std::move(flow_);
  }

 private:
  /// The wanted sharding of a range of one dim, which starts at the index that is its key.
  using Pieces = std::map<int64_t, AxisState>;

  bool flows() const { return flow_.verdict == Verdict::Flows; }
  void require(bool holds) { flow_.verdict = holds || !flows() ? flow_.verdict : Verdict::Blocked; }

  /// A value without a gradient can be sliced for free wherever it is used, so it is not followed.
  void want(ValueId id, const AxisState& state, int64_t begin = 0) {
    const auto& value = trace_.values[id];
    if (!value.has_gradient && id >= trace_.state.size()) {
      return;
    }
    wanted_[id].try_emplace(begin, state);
    value.producer ? to_pull_.insert(*value.producer) : reached_.insert(id);
  }

  /// Nothing unless the pieces cover one dim of the value.
  std::optional<AxisState> wanted_for(ValueId id) const {
    const auto& pieces = wanted_.at(id);
    const auto& first = pieces.begin()->second;
    const int64_t size = trace_.values[id].sizes[first.dim];
    if (first.owners.size() == size) {
      return first;
    }
    std::vector<Owners> owners;
    int64_t covered = 0;
    for (const auto& [begin, piece] : pieces) {
      if (begin != covered || piece.dim != first.dim) {
        return std::nullopt;
      }
      covered += owners.emplace_back(piece.owners).size();
    }
    return covered == size ? std::optional(AxisState::cut(first.dim, Owners::concatenated(owners)))
                           : std::nullopt;
  }

  bool place(ValueId tensor, const AxisState& state) {
    auto options = options_for(state.owners, parts_);
    if (!options) {
      return false;
    }
    options->balanced = is_balanced_;
    const Shard shard(state.dim, *options);
    if (const auto other = taken_.find(tensor); other != taken_.end() && other->second != shard) {
      return false;
    }
    states_[tensor] = state;
    return flow_.shardings.try_emplace(tensor, shard).first->second == shard;
  }

  /// Places the parameter of which `view` has a whole dim.
  bool place_source(ValueId view, const AxisState& state) {
    const auto source = trace_.values[view].source.value();
    const auto dim = trace_.source_dim(view, state.dim);
    return dim && trace_.values[source].sizes[*dim] == state.owners.size() &&
           place(source, AxisState::cut(*dim, state.owners));
  }

  void pull(OpId id) {
    const auto& op = trace_.ops[id];
    to_check_.insert(id);
    for (size_t result = 0; result < op.results.size() && flows(); ++result) {
      if (wanted_.contains(op.results[result])) {
        const auto state = wanted_for(op.results[result]);
        require(state && pull_result(op, result, *state));
      }
    }
  }

  bool pull_result(const TracedOp& op, size_t result, const AxisState& state) {
    if (op.use && state.dim == op.use->result_dim) {
      if (const auto other = taken_.find(op.use->parameter);
          other != taken_.end() && other->second.dim == op.use->row_dim) {
        flow_.verdict = Verdict::Taken;
        return false;
      }
      flow_.has_column |= !op.use->is_lookup;
    }
    if (op.name == "view" || op.name == "_unsafe_view" || op.name == "_reshape_alias") {
      if (auto before = reshape_cut(state, trace_.values[op.results[0]].sizes,
                                    trace_.values[op.operands[0]].sizes)) {
        want(op.operands[0], *before);
      } else {
        flow_.has_shared_operand = flow_.gathers_gradient = true;
      }
      return true;
    }
    const RuleStep step(trace_, op, {});
    if (!step.signature || result >= step.signature->outputs.size()) {
      return false;
    }
    const auto& labels = step.signature->outputs[result].labels;
    return state.dim < std::ssize(labels) && labels[state.dim].id >= 0
               ? pull_label(op, *step.signature, labels[state.dim], state.owners)
               : pull_range(op, result, state);
  }

  bool pull_label(const TracedOp& op, const Signature& signature, Label label,
                  const Owners& owners) {
    bool is_found = false;
    for (size_t index = 0; index < op.operands.size(); ++index) {
      const auto& labels = signature.inputs[index].labels;
      const auto own = std::ranges::find(labels, label.id, &Label::id);
      if (own == labels.end()) {
        continue;
      }
      is_found = true;
      const ValueId operand = op.operands[index];
      // A mask or a table that the model keeps is best left whole, unlike running statistics.
      if (!trace_.values[operand].has_gradient && op.name.find("batch_norm") == std::string::npos) {
        continue;
      }
      if (own->scale == label.scale) {
        want(operand, AxisState::cut(own - labels.begin(), owners));
      } else if (const auto each = owners.factor(owners.size() / label.scale, label.scale)) {
        want(operand, AxisState::cut(own - labels.begin(), each->merged(1, own->scale)));
      } else {
        flow_.has_shared_operand = true;
        shares_keys_.insert(&op);
      }
    }
    return is_found;
  }

  /// For the ops that make a dim from ranges of others, which labels cannot express.
  bool pull_range(const TracedOp& op, size_t result, const AxisState& state) {
    const auto size_of = [&](ValueId value) {
      const auto& sizes = trace_.values[value].sizes;
      return state.dim < std::ssize(sizes) ? sizes[state.dim] : 0;
    };
    int64_t begin = 0;
    if (op.name == "cat") {
      for (const ValueId operand : op.operands) {
        const int64_t end = begin + size_of(operand);
        if (end > begin && trace_.values[operand].has_gradient) {
          want(operand, AxisState::cut(state.dim, state.owners.sliced(begin, end)));
        }
        begin = end;
      }
    } else if (op.name.find("split") != std::string::npos) {
      for (size_t earlier = 0; earlier < result; ++earlier) {
        begin += size_of(op.results[earlier]);
      }
      want(op.operands[0], state, begin);
    } else if (op.name == "slice") {
      auto arguments = op.arguments;
      const BoundCall call(op.entry->op, arguments);
      want(op.operands[0], state, slice_bounds(call, size_of(op.operands[0])).begin);
      return call["step"].toInt() == 1;
    } else if (op.name == "repeat" && trace_.values[op.operands[0]].sizes.size() ==
                                          trace_.values[op.results[0]].sizes.size()) {
      want(op.operands[0],
           AxisState::cut(state.dim, state.owners.sliced(0, size_of(op.operands[0]))));
    } else {
      // Each rank takes its part of a broadcast dim from the one index that all have.
      flow_.has_broadcast = true;
      return op.name == "expand";
    }
    return true;
  }

  void check(OpId id) {
    const auto& op = trace_.ops[id];
    if (std::ranges::none_of(op.operands, [&](ValueId value) { return states_.contains(value); })) {
      return;
    }
    if (op.use && states_.contains(op.use->input) &&
        states_.at(op.use->input).cuts(op.use->input_dim)) {
      const auto state = AxisState::cut(op.use->weight_dim, states_.at(op.use->input).owners);
      const auto present = states_.find(op.use->weight);
      require(present != states_.end() ? present->second == state
                                       : place_source(op.use->weight, state));
      flow_.rows.insert(id);
      return;
    }
    const RuleStep step(trace_, op, states_);
    // Where a group of query heads spans ranks, attention first gives each head a copy of its key.
    const bool is_composite =
        (step.signature && step.signature->composite) ||
        (shares_keys_.contains(&op) && op.name.find("attention") != std::string::npos);
    require(is_composite || (step.is_local() && can_slice_operands(op, step)));
    if (flows()) {
      note_results(op, is_composite ? results_of_composite(op, step) : step.results);
    }
  }

  /// A whole operand's gradient would have to be gathered, so a parameter is sharded too.
  bool can_slice_operands(const TracedOp& op, const RuleStep& step) {
    for (size_t index = 0; index < op.operands.size(); ++index) {
      const ValueId id = op.operands[index];
      if (step.given[index].is_cut() || !step.needed[index].is_cut() ||
          !trace_.values[id].has_gradient || wanted_.contains(id)) {
        continue;
      }
      if (!trace_.values[id].source || !place_source(id, step.needed[index])) {
        return false;
      }
    }
    return true;
  }

  /// Such an op exchanges a few statistics at most. Those are whole, and its other results are
  /// sharded as they are wanted, or else as the operand of their shape is.
  AxisStates results_of_composite(const TracedOp& op, const RuleStep& step) const {
    AxisStates results(op.results.size());
    for (size_t result = 0; result < results.size(); ++result) {
      for (size_t index = op.operands.size(); index-- > 0;) {
        if (step.given[index].is_cut() &&
            trace_.values[op.operands[index]].sizes == trace_.values[op.results[result]].sizes) {
          results[result] = step.given[index];
        }
      }
      if (wanted_.contains(op.results[result])) {
        results[result] = wanted_for(op.results[result]).value();
      }
    }
    return results;
  }

  void note_results(const TracedOp& op, const AxisStates& results) {
    // A table of biases may serve the heads of every layer. Its other readers belong to other
    // flows.
    const bool is_own =
        (op.use && !op.use->is_lookup) ||
        std::ranges::any_of(op.operands, [&](auto id) { return own_.contains(id); });
    const auto with_gradients = std::ranges::count_if(
        op.operands, [&](ValueId id) { return trace_.values[id].has_gradient; });
    for (size_t result = 0; result < results.size(); ++result) {
      const ValueId id = op.results[result];
      // A sum over one operand is a statistic. A product of two would be as large as they are.
      require(!results[result].is_partial() || with_gradients <= 1);
      if (results[result].is_cut()) {
        states_[id] = results[result];
        if (is_own) {
          own_.insert(id);
          to_check_.insert(trace_.values[id].readers.begin(), trace_.values[id].readers.end());
        }
      }
    }
  }

  const ModuleTrace& trace_;
  const Shardings& taken_;
  int64_t parts_;
  bool is_balanced_;
  Owners owners_;
  Flow flow_;

  std::map<ValueId, Pieces> wanted_;
  std::set<OpId> to_pull_;
  /// The parameters and buffers at which the first pass has ended.
  std::set<ValueId> reached_;
  /// The ops that have an operand with fewer parts than their result.
  std::set<const TracedOp*> shares_keys_;

  ValueStates states_;
  std::set<OpId> to_check_;
  /// The sharded values that come from this flow's column layers.
  std::set<ValueId> own_;
};

}  // namespace

Flow flow_into(const ModuleTrace& trace, OpId row, int64_t unit, const Shardings& taken) {
  const auto& use = trace.ops[row].use.value();
  FlowFinder finder(trace, taken, trace.values[use.input].sizes[use.input_dim], unit);
  finder.want(use.input, use.input_dim);
  finder.want(use.weight, use.weight_dim);
  finder.visit(row);
  auto flow = finder.run();
  if (flow.verdict == Verdict::Flows && !flow.rows.contains(row)) {
    flow.verdict = Verdict::Blocked;
  }
  return flow;
}

Flow flow_from(const ModuleTrace& trace, OpId column, const Shardings& taken) {
  const ValueId result = trace.ops[column].results[0];
  const int64_t dim = trace.ops[column].use.value().result_dim;
  FlowFinder finder(trace, taken, trace.values[result].sizes[dim], /*unit=*/1);
  finder.want(result, dim);
  return finder.run();
}

std::optional<std::set<OpId>> follow_sequence(const ModuleTrace& trace,
                                              const std::map<ValueId, int64_t>& starts,
                                              int64_t degree) {
  ValueStates states;
  std::set<OpId> to_check;
  const auto reach = [&](ValueId id, const AxisState& state) {
    const auto& readers = trace.values[id].readers;
    states[id] = state;
    to_check.insert(readers.begin(), readers.end());
    return state.is_cut() && !state.owners.sole_owner() && !readers.empty();
  };
  for (const auto& [id, dim] : starts) {
    if (!reach(id, AxisState::cut(dim, Owners::chunked(trace.values[id].sizes[dim], degree)))) {
      return std::nullopt;
    }
  }
  std::set<OpId> products;
  bool has_residual = false;
  while (!to_check.empty()) {
    const OpId id = to_check.extract(to_check.begin()).value();
    const auto& op = trace.ops[id];
    if (op.use && states.contains(op.use->input)) {
      products.insert(id);
      continue;
    }
    const RuleStep step(trace, op, states);
    if (!step.is_local() || op.results.empty() || !reach(op.results[0], step.results[0])) {
      return std::nullopt;
    }
    for (size_t result = 1; result < op.results.size(); ++result) {
      reach(op.results[result], step.results[result]);
    }
    has_residual |= op.name == "add" && std::ranges::all_of(step.given, &AxisState::is_cut);
  }
  return has_residual ? std::optional(products) : std::nullopt;
}

}  // namespace tessera::detail
