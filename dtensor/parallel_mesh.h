#pragma once

#include <tessera/dtensor/device_mesh.h>

namespace tessera {

/// Gives the slice for each kind of parallelism, of a mesh from `ParallelDims::build_mesh` or
/// `stage_mesh`, so that no other code needs the names of its axes.
class ParallelMesh {
 public:
  explicit ParallelMesh(DeviceMesh mesh) : mesh_(std::move(mesh)) {}
  /// The axes of such a mesh, in order.
  static std::vector<MeshAxis> axes(const ParallelDims& dims);

  /// The ranks that divide the rows of a batch, for `shard_batch`.
  DeviceMesh batch() const;
  /// The ranks that divide a layer's features, for `parallelize_module`. Between layers they divide
  /// the sequence.
  DeviceMesh tensor() const;
  /// The ranks that replicate or shard each weight, for `replicate` and `fully_shard`.
  DeviceMesh weights() const;
  bool shards_weights() const;

 private:
  DeviceMesh mesh_;
};

}  // namespace tessera
