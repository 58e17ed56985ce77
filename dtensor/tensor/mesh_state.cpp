#include <tessera/dtensor/tensor/mesh_state.h>
#include <tessera/runtime/support/hash.h>

namespace tessera::detail {

MeshState::MeshState(std::shared_ptr<const Grid> grid, std::vector<Axis> axes)
    : grid(std::move(grid)), axes(std::move(axes)), hash(this->grid->id) {
  for (const auto& axis : this->axes) {
    hash = mix_all(mix_bytes(hash, axis.name), axis.parts);
    for (const size_t part : axis.parts) {
      mask |= axis_bit(part);
    }
  }
}

DeviceMesh MeshState::handle(std::shared_ptr<const Grid> grid, std::vector<Axis> axes) {
  return DeviceMesh(std::make_shared<MeshState>(std::move(grid), std::move(axes)));
}

int64_t MeshState::size_of(const Axis& axis) const {
  int64_t size = 1;
  for (const size_t part : axis.parts) {
    size *= grid->sizes[part];
  }
  return size;
}

DeviceMesh submesh(const DeviceMesh& mesh, AxisMask axes) {
  const auto& grid = MeshState::of(mesh).grid;
  std::vector<MeshState::Axis> kept;
  for (size_t axis = 0; axis < grid->ndim(); ++axis) {
    if (has_axis(axes, axis)) {
      kept.push_back({grid->names[axis], {axis}});
    }
  }
  return MeshState::handle(grid, std::move(kept));
}

}  // namespace tessera::detail
