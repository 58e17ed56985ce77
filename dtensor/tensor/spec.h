#pragma once

#include <tessera/dtensor/tensor/mesh_state.h>

namespace tessera::detail {

/// How the dispatcher treats a tensor, besides its layout. Views and casts inherit these.
struct Marks {
  /// Axes whose sharding is "storage-only": it just saves memory, as in FSDP. An op that combines
  /// the tensor with others all-gathers it first.
  AxisMask storage = 0;
  /// The tensor is a parameter, so the solver avoids redistributing it.
  bool is_weight = false;
  /// The shard lies in the host's memory, though the tensor counts as on the world's device.
  bool is_offloaded = false;
};

/// Everything about a distributed tensor but its values and dtype. Immutable and shared.
/// All of it is equal on all ranks, except the two members named `local`.
struct Spec {
  const Grid& grid() const { return grid_of(mesh); }
  Region region() const { return layout.region(grid().coordinates()); }
  Placements placements() const;
  /// For example "[4, 6] on dp: Shard(0), tp: Partial(sum)".
  std::string to_string() const;

  DeviceMesh mesh;
  Layout layout;
  Sizes strides;
  Marks marks;
  Sizes local_sizes;
  /// The strides of a dense shard whose dims lie in memory in the order of `strides`.
  Sizes local_strides;
  uint64_t hash;
};

using SpecPtr = std::shared_ptr<const Spec>;

/// Without `strides` the tensor is contiguous. `mesh` is widened if it cannot state the layout.
SpecPtr make_spec(DeviceMesh mesh, Layout layout, Marks marks = {},
                  std::optional<Sizes> strides = std::nullopt);

Layout replicated_layout(const DeviceMesh& mesh, at::IntArrayRef sizes);

/// `layout` with `placements` applied to the axes of `mesh`. A Shard divides the shards that the
/// grid's other axes have left. Errors start with `operation`.
Layout place(const Layout& layout, const DeviceMesh& mesh, const Placements& placements,
             std::string_view operation);

std::string describe(const Layout& layout, const Grid& grid);

}  // namespace tessera::detail
