#include <tessera/dtensor/layout/route.h>
#include <tessera/dtensor/ops/aliases.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/ops/join_parts.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {
namespace {

/// Each rank's shape and fingerprint, in the order of the grid.
struct Parts {
  Parts(const at::Tensor& local, const Grid& grid, bool with_values) : grid(grid) {
    auto& group = *grid.line(grid.all_axes()).group;
    const auto different =
        group.dissenters(local.dim() << 8 | static_cast<int>(local.scalar_type()));
    TESSERA_CHECK(different.empty(),
                  "from_local: the dtype or the number of dims on {} differs from that on rank {}.",
                  name_ranks(different), grid.ranks[0]);
    auto card = local.sizes().vec();
    card.push_back(with_values ? static_cast<int64_t>(fingerprint(local)) : 0);
    shapes = group.share(card);
    for (auto& shape : shapes) {
      fingerprints.push_back(shape.back());
      shape.pop_back();
    }
  }

  size_t index_of(const Sizes& coordinates) const {
    return std::ranges::find(grid.ranks, grid.rank_at(coordinates)) - grid.ranks.begin();
  }

  Sizes global_shape(const DeviceMesh& mesh, const Placements& placements) const {
    Sizes shape = shapes[0];
    for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
      AxisMask cutting = 0;
      for (size_t axis = 0; axis < std::min<size_t>(placements.size(), mesh.ndim()); ++axis) {
        const auto* shard = std::get_if<Shard>(&placements[axis]);
        if (shard != nullptr && (shard->dim == dim || shard->dim == dim - std::ssize(shape))) {
          for (const size_t part : MeshState::of(mesh).axes[axis].parts) {
            cutting |= axis_bit(part);
          }
        }
      }
      shape[dim] = 0;
      for (const auto& peer : peers_along(cutting, grid.sizes, Sizes(grid.ndim()))) {
        shape[dim] += shapes[index_of(peer)][dim];
      }
    }
    return shape;
  }

  void check(const Layout& layout) const {
    Ranks unequal;
    int64_t reference = 0;
    for (const auto& peer : peers_along(grid.all_axes(), grid.sizes, Sizes(grid.ndim()))) {
      const size_t index = index_of(peer);
      const auto expected = sizes_of(layout.region(peer));
      TESSERA_CHECK(shapes[index] == expected,
                    "from_local: rank {} has a part of shape {}, but holds {} of {}.",
                    grid.ranks[index], shapes[index], expected, describe(layout, grid));
      const auto first =
          peers_along(layout.axes_where(&AxisState::is_replicated), grid.sizes, peer)[0];
      if (fingerprints[index] != fingerprints[index_of(first)]) {
        reference = unequal.empty() ? grid.rank_at(first) : reference;
        unequal.push_back(grid.ranks[index]);
      }
    }
    TESSERA_CHECK(
        unequal.empty(),
        "from_local: the tensor is {}, but the values on {} differ from those of a replica, "
        "such as rank {}.",
        describe(layout, grid), name_ranks(unequal), reference);
  }

  const Grid& grid;
  std::vector<Sizes> shapes;
  Sizes fingerprints;
};

}  // namespace

at::Tensor join_parts(const at::Tensor& local, const DeviceMesh& mesh, const Placements& placements,
                      const FromLocalOptions& options, AxisMask averaged) {
  TESSERA_CHECK(local.defined() && !is_distributed_tensor(local),
                "from_local: the part must be a plain tensor.");
  const ScopedValue<std::string_view> op(Recording::op, "from_local");
  std::optional<Parts> parts;
  if (options.check || !options.shape) {
    parts.emplace(local, grid_of(mesh), options.check);
  }
  const auto shape = options.shape ? *options.shape : parts.value().global_shape(mesh, placements);
  const auto layout = place(replicated_layout(mesh, shape), mesh, placements, "from_local");
  TESSERA_CHECK(local.is_floating_point() || local.is_complex() ||
                    std::ranges::count(placements, Placement(Partial(ReduceOp::Avg))) == 0,
                "from_local: Partial(avg) needs a floating dtype, not {}.",
                c10::toString(local.scalar_type()));
  if (parts) {
    parts->check(layout);
  }
  const auto spec = make_spec(mesh, layout);
  const auto tensor = averaged == 0 ? global_view(local, spec) : wrap_shard(local, spec, averaged);
  return shape.empty() ? conform(tensor, make_spec(mesh, layout.reduced()), "from_local") : tensor;
}

}  // namespace tessera::detail
