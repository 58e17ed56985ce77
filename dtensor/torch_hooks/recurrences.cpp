#include <ATen/ATen.h>

#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/torch_hooks/interception.h>
#include <tessera/runtime/support/bounded_cache.h>
#include <tessera/runtime/support/hash.h>

// The fused kernels of LSTMs, GRUs and RNNs keep opaque state for backward, which no rule can
// shard. So each rank runs the plain op, and its plain backward, on its own sequences.
namespace tessera::detail {
namespace {

constexpr std::string_view kRecurrence = "recurrence";
/// The batch's dim in a hidden state.
constexpr int64_t kStateBatch = 1;

/// Whether only the batch is sharded, and every rank has some of it.
bool cuts_only(const Layout& layout, int64_t batch, const Grid& grid) {
  const auto suits = [&](const AxisState& axis) {
    return axis.is_replicated() || axis.cuts(batch);
  };
  const auto has_some = [&](int64_t rank) {
    return count(layout.region(grid.coordinates_of(rank).value())[batch]) > 0;
  };
  thread_local BoundedCache<bool, 1024> known;
  return known.get(mix(mix(grid.id, layout.hash()), batch), [&] {
    return !layout.is_replicated() && std::ranges::all_of(layout.axes, suits) &&
           std::ranges::all_of(grid.ranks, has_some);
  });
}

Tensors recur_on_own_sequences(const BoundCall& call) {
  const auto input = call.tensor("input");
  const auto* state = state_of(input);
  // The kernel's dropout would depend on the mesh.
  const bool drops = call.flag("train") && call["dropout"].toDouble() > 0;
  if (state == nullptr || drops || input.dim() != 3 || !is_on_one_grid(call, *state->spec)) {
    return {};
  }
  const auto& mesh = state->spec->mesh;
  const int64_t batch = call.flag("batch_first") ? 0 : 1;
  const auto cuts = lasting_cuts(input);
  const auto is_weight = [&](const Operand& operand) {
    return call.schema().arguments()[operand.argument].name() == "params";
  };
  const auto fits = [&](const Operand& operand) {
    const auto& tensor = operand.tensor;
    return is_weight(operand)
               ? state_of(tensor) == nullptr || lasting_cuts(tensor).is_replicated()
               : operand.argument == 0 ||
                     (tensor.dim() == 3 && tensor.size(kStateBatch) == input.size(batch));
  };
  const auto operands = operands_of(call);
  if (!std::ranges::all_of(operands, fits) || !cuts_only(cuts, batch, grid_of(mesh))) {
    return {};
  }

  // A spec that is sharded along `dim` as the batch is. Without `dim`, it is Partial on those axes.
  const auto spec_for = [&](Sizes sizes, std::optional<int64_t> dim) {
    Layout layout{std::move(sizes), cuts.axes};
    for (auto& axis : layout.axes) {
      if (axis.is_cut()) {
        axis = dim ? AxisState::cut(*dim, axis.owners) : AxisState::partial();
      }
    }
    return make_spec(mesh, std::move(layout));
  };
  auto arguments = call.arguments();
  transform_operands(arguments, [&](size_t index, const at::Tensor& tensor) {
    const auto gradient =
        spec_for(tensor.sizes().vec(), is_weight(operands[index])
                                           ? std::nullopt
                                           : std::optional(index == 0 ? batch : kStateBatch));
    const auto value = make_spec(mesh, gradient->layout.reduced());
    return unwrap_shard(relayout(tensor, value, /*pinned=*/0, kRecurrence), gradient);
  });
  auto results = BoundCall(call.op(), arguments).run();
  for (size_t index = 0; index < results.size(); ++index) {
    const int64_t dim = index == 0 ? batch : kStateBatch;
    auto sizes = results[index].sizes().vec();
    sizes[dim] = input.size(batch);
    results[index] = wrap_shard(results[index].contiguous(), spec_for(std::move(sizes), dim));
  }
  return results;
}

}  // namespace

void intercept_recurrences() {
  for (const char* name : {"lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input"}) {
    intercept(name, recur_on_own_sequences);
  }
}

}  // namespace tessera::detail
