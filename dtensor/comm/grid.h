#pragma once

#include <map>

#include <tessera/dtensor/comm/device_mesh.h>
#include <tessera/dtensor/comm/world_state.h>
#include <tessera/dtensor/layout/layout.h>

namespace tessera::detail {

/// A mesh as it was made, before any slicing or flattening. Layouts are stated on its axes.
class Grid {
 public:
  /// This rank's group along some axes, and their names joined by "+".
  struct Line {
    Group* group;
    std::string name;
  };

  Grid(World world, const std::vector<MeshAxis>& axes, Ranks ranks);

  size_t ndim() const { return sizes.size(); }
  AxisMask all_axes() const { return axis_bit(ndim()) - 1; }
  /// This rank's. Throws if it is not in the grid.
  const Sizes& coordinates() const;
  std::optional<Sizes> coordinates_of(int64_t rank) const;
  int64_t rank_at(const Sizes& coordinates) const;
  bool has_this_rank() const { return own_.has_value(); }
  const Line& line(AxisMask axes) const;

  World world;
  std::vector<std::string> names;
  Sizes sizes;
  Ranks ranks;
  /// Equal for equal grids, in every process.
  uint64_t id;

 private:
  std::optional<Sizes> own_;
  mutable std::mutex mutex_;
  mutable std::map<AxisMask, Line> lines_;
};

struct MeshState {
  /// One or more of the grid's axes, the first varying slowest.
  struct Axis {
    std::string name;
    std::vector<size_t> parts;
  };

  static const MeshState& of(const DeviceMesh& mesh) { return *mesh.state_; }
  static DeviceMesh handle(std::shared_ptr<const Grid> grid, std::vector<Axis> axes);

  MeshState(std::shared_ptr<const Grid> grid, std::vector<Axis> axes);
  int64_t size_of(const Axis& axis) const;

  std::shared_ptr<const Grid> grid;
  std::vector<Axis> axes;
  AxisMask mask = 0;
  uint64_t hash;
};

inline const Grid& grid_of(const DeviceMesh& mesh) {
  return *MeshState::of(mesh).grid;
}

/// The axes of its grid that a mesh spans.
inline AxisMask mask_of(const DeviceMesh& mesh) {
  return MeshState::of(mesh).mask;
}

/// The slice of `mesh`'s grid along the given axes, none of them flattened.
DeviceMesh submesh(const DeviceMesh& mesh, AxisMask axes);

}  // namespace tessera::detail
