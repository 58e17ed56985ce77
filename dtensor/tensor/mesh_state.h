#pragma once

#include <tessera/dtensor/device_mesh.h>
#include <tessera/dtensor/layout/layout.h>
#include <tessera/runtime/comm/grid.h>

namespace tessera::detail {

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
