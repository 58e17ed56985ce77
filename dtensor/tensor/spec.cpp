#include <ATen/ExpandUtils.h>
#include <c10/util/strides.h>

#include <tessera/dtensor/tensor/spec.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>

namespace tessera::detail {
namespace {

/// The placement on one axis of a mesh, unless the parts of a flattened axis differ.
std::optional<Placement> placement_on(const MeshState::Axis& axis, const Layout& layout,
                                      const Grid& grid) {
  std::optional<Placement> common;
  for (const size_t part : axis.parts) {
    if (grid.sizes[part] > 1) {
      if (common && *common != layout.axes[part].placement()) {
        return std::nullopt;
      }
      common = layout.axes[part].placement();
    }
  }
  return common.value_or(Replicate());
}

Owners cut_for(const Shard& shard, int64_t dim, int64_t parts, const Layout& layout,
               std::string_view operation) {
  const auto [blocks, unit, balanced, first_block, zigzag] = shard.options;
  TESSERA_CHECK(blocks > 0 && unit > 0 && first_block > 0 &&
                    layout.sizes[dim] % ((blocks - 1 + first_block) * unit) == 0,
                "{}: {} does not divide a dim of size {} into whole blocks and units.", operation,
                to_string(shard), layout.sizes[dim]);
  return Owners::chunked(layout.sizes[dim], parts, shard.options, layout.cuts_of(dim));
}

}  // namespace

Placements Spec::placements() const {
  Placements result;
  for (const auto& axis : MeshState::of(mesh).axes) {
    result.push_back(placement_on(axis, layout, grid()).value_or(Replicate()));
  }
  return result;
}

std::string Spec::to_string() const {
  return describe(layout, grid());
}

std::string describe(const Layout& layout, const Grid& grid) {
  std::vector<std::string> axes;
  for (size_t axis = 0; axis < grid.ndim(); ++axis) {
    if (const auto& state = layout.axes[axis]; !state.is_replicated()) {
      axes.push_back(fmt::format("{}: {}", grid.names[axis], to_string(state.placement())));
      if (grid.is_inner_factor(axis + 1) &&
          layout.axes[axis + 1].placement() == state.placement()) {
        ++axis;
      } else if (state.is_cut() &&
                 state.owners != Owners::chunked(state.owners.size(), grid.sizes[axis])) {
        axes.back() += fmt::format(" as {}", state.owners.to_string());
      }
    }
  }
  return axes.empty() ? fmt::format("{} replicated", layout.sizes)
                      : fmt::format("{} on {}", layout.sizes, fmt::join(axes, ", "));
}

SpecPtr make_spec(DeviceMesh mesh, Layout layout, Marks marks, std::optional<Sizes> strides) {
  const auto& grid = grid_of(mesh);
  const AxisMask used = grid.all_axes() & ~layout.axes_where(&AxisState::is_replicated);
  const auto is_uniform = [&](const auto& axis) {
    return placement_on(axis, layout, grid).has_value();
  };
  if ((used & ~mask_of(mesh)) != 0 || !std::ranges::all_of(MeshState::of(mesh).axes, is_uniform)) {
    mesh = submesh(mesh, used | mask_of(mesh));
  }
  marks.storage &= layout.axes_where(&AxisState::is_cut);
  marks.is_offloaded &= marks.storage != 0;
  const auto contiguous = c10::contiguous_strides(layout.sizes);
  Spec spec{std::move(mesh), std::move(layout),
            std::move(strides).value_or(Sizes(contiguous.begin(), contiguous.end())), marks};
  spec.local_sizes = grid.has_this_rank() ? sizes_of(spec.region()) : Sizes{0};
  spec.local_strides =
      grid.has_this_rank() ? at::infer_dense_strides(spec.local_sizes, spec.strides) : Sizes{1};
  spec.hash = mix_all(mix(MeshState::of(spec.mesh).hash, spec.layout.hash()), spec.strides);
  spec.hash =
      mix(mix(spec.hash, marks.storage), (marks.is_weight ? 1 : 0) | (marks.is_offloaded ? 2 : 0));
  return std::make_shared<const Spec>(std::move(spec));
}

Layout replicated_layout(const DeviceMesh& mesh, at::IntArrayRef sizes) {
  return {sizes.vec(), AxisStates(grid_of(mesh).ndim())};
}

Layout place(const Layout& layout, const DeviceMesh& mesh, const Placements& placements,
             std::string_view operation) {
  const auto& state = MeshState::of(mesh);
  TESSERA_CHECK(placements.size() == state.axes.size(),
                "{}: {} needs one placement for each of its {} axes, but got {}.", operation,
                mesh.to_string(), state.axes.size(), to_string(placements));
  Layout placed = layout.replicated_on(state.mask);
  const auto ndim = std::ssize(layout.sizes);
  for (size_t index = 0; index < placements.size(); ++index) {
    const auto& axis = state.axes[index];
    int64_t stride = state.size_of(axis);
    AxisState whole;
    if (const auto* shard = std::get_if<Shard>(&placements[index])) {
      TESSERA_CHECK(shard->dim >= -ndim && shard->dim < ndim, "{}: a tensor of shape {} has no {}.",
                    operation, layout.sizes, to_string(*shard));
      const int64_t dim = (shard->dim + ndim) % ndim;
      whole = AxisState::cut(dim, cut_for(*shard, dim, stride, placed, operation));
    } else if (const auto* partial = std::get_if<Partial>(&placements[index])) {
      whole = AxisState::partial(partial->op);
    }
    for (const size_t part : axis.parts) {
      const int64_t size = state.grid->sizes[part];
      stride /= size;
      if (size > 1) {
        placed.axes[part] = whole;
        placed.axes[part].owners = whole.owners.digit(stride, size);
      }
    }
  }
  const auto first = std::ranges::find_if(placed.axes, &AxisState::is_partial);
  for (const auto& other : placed.axes) {
    TESSERA_CHECK(
        !other.is_partial() || other.op == first->op ||
            (other.is_additive() && first->is_additive()),
        "{}: Partial({}) and Partial({}) cannot be mixed, since their order would matter.",
        operation, to_string(first->op), to_string(other.op));
  }
  return placed;
}

}  // namespace tessera::detail
