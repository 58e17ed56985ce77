#include <numeric>

#include <ATen/ATen.h>

#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/torch_hooks/interception.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/scoped_value.h>

// The size of a boolean mask's result depends on its values, so no rule can describe it. Where rows
// are sharded, each rank picks from its own, and the ranks exchange only the count for each row.
namespace tessera::detail {
namespace {

constexpr std::string_view kMasking = "index by mask";

/// A spec for a tensor of `sizes` that keeps only the sharding of dim 0 from `spec`.
SpecPtr cut_by_rows(const Spec& spec, at::IntArrayRef sizes) {
  Layout layout{sizes.vec(), spec.layout.axes};
  std::ranges::replace_if(
      layout.axes, [](const AxisState& axis) { return !axis.cuts(0); }, AxisState{});
  return make_spec(spec.mesh, std::move(layout));
}

/// For each row of the whole mask, how many elements are true.
Sizes count_by_row(const at::Tensor& own_mask, const Spec& spec) {
  const ScopedValue op(Recording::op, kMasking);
  const Sizes rows{spec.layout.sizes[0]};
  const auto own = wrap(own_mask.unsqueeze(-1).flatten(1).sum(1), cut_by_rows(spec, rows));
  const auto all =
      shard_under(own, *make_spec(spec.mesh, replicated_layout(spec.mesh, rows))).cpu();
  return {all.const_data_ptr<int64_t>(), all.const_data_ptr<int64_t>() + rows[0]};
}

/// The layout of the result. The first `masked_dims` dims become one, in which each picked element
/// stays on the rank that held its row.
Layout picked_layout(Layout layout, int64_t masked_dims, const Sizes& counts) {
  layout.sizes.erase(layout.sizes.begin(), layout.sizes.begin() + masked_dims - 1);
  layout.sizes[0] = std::reduce(counts.begin(), counts.end());
  for (auto& axis : layout.axes) {
    if (axis.cuts(0)) {
      Owners::Runs runs;
      auto row = counts.begin();
      for (int64_t repeat = 0; repeat < axis.owners.repeats(); ++repeat) {
        for (const auto& [length, owner] : axis.owners.pattern()) {
          runs.push_back({std::reduce(row, row + length), owner});
          row += length;
        }
      }
      axis.owners = Owners(runs);
    } else if (axis.is_cut()) {
      axis.dim -= masked_dims - 1;
    }
  }
  return layout;
}

/// Picks by `mask` from this rank's rows of `self`, which are the call's only two operands. Returns
/// no results if the layout does not allow that.
Tensors pick_from_own_rows(const BoundCall& call, const at::Tensor& mask) {
  const auto self = call.tensor();
  const auto* state = state_of(self);
  const int64_t dims = mask.dim();
  if (state == nullptr || mask.scalar_type() != at::kBool || dims == 0 || dims > self.dim() ||
      mask.sizes() != self.sizes().slice(0, dims) || !is_on_one_grid(call, *state->spec)) {
    return {};
  }
  const auto spec = make_spec(state->spec->mesh, lasting_cuts(self));
  const auto cuts_within_rows = [&](const AxisState& axis) {
    return axis.is_cut() && axis.dim > 0 && axis.dim < dims;
  };
  if (spec->layout.cuts_of(0).empty() || std::ranges::any_of(spec->layout.axes, cuts_within_rows)) {
    return {};
  }
  const auto own = unwrap_shard(conform(self, spec, kMasking), spec, {.gets_new_memory = true});
  const auto mask_spec = cut_by_rows(*spec, mask.sizes());
  const auto own_mask = unwrap_shard(conform(mask, mask_spec, kMasking), mask_spec);
  const auto picked = picked_layout(spec->layout, dims, count_by_row(own_mask, *spec));
  auto arguments = call.arguments();
  transform_operands(arguments,
                     [&](size_t index, const at::Tensor&) { return index == 0 ? own : own_mask; });
  const auto own_picks = BoundCall(call.op(), arguments).run()[0];
  return {wrap_shard(own_picks.contiguous(), make_spec(spec->mesh, picked))};
}

}  // namespace

void intercept_masks() {
  intercept("index.Tensor", [](const BoundCall& call) {
    const auto indices = call["indices"].toListRef();
    const bool is_lone =
        indices.size() == 1 && indices[0].isTensor() && indices[0].toTensor().defined();
    return is_lone ? pick_from_own_rows(call, indices[0].toTensor()) : Tensors{};
  });
  intercept("masked_select", [](const BoundCall& call) {
    const auto mask = call.tensor("mask");
    return mask.sizes() == call.tensor().sizes() ? pick_from_own_rows(call, mask) : Tensors{};
  });
}

}  // namespace tessera::detail
