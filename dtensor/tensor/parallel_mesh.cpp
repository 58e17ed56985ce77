#include <tessera/dtensor/parallel_mesh.h>

namespace tessera {
namespace {

constexpr const char* kReplicasAxis = "dp_replicate";
constexpr const char* kShardsAxis = "dp_shard";
constexpr const char* kTensorAxis = "tp";

}  // namespace

std::vector<MeshAxis> ParallelMesh::axes(const ParallelDims& dims) {
  return {{kReplicasAxis, dims.dp_replicate}, {kShardsAxis, dims.dp_shard}, {kTensorAxis, dims.tp}};
}

DeviceMesh ParallelDims::build_mesh(const World& world) const {
  return {world, ParallelMesh::axes(*this)};
}

DeviceMesh ParallelMesh::batch() const {
  return mesh_[{kReplicasAxis, kShardsAxis}];
}

DeviceMesh ParallelMesh::tensor() const {
  return mesh_[kTensorAxis];
}

DeviceMesh ParallelMesh::weights() const {
  return batch();
}

bool ParallelMesh::shards_weights() const {
  return mesh_.size(kShardsAxis) > 1;
}

}  // namespace tessera
