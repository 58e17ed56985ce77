#pragma once

#include <tessera/dtensor/device_mesh.h>

namespace tessera {

/// Gives the slice for each kind of parallelism, of a mesh from `ParallelDims::build_mesh` or
/// `stage_mesh`, so that no other code needs the names of its axes.
class ParallelMesh {
 public:
  explicit ParallelMesh(DeviceMesh mesh) : mesh_(std::move(mesh)) {}
  /// Such a mesh on the given ranks.
  static DeviceMesh build(const World& world, const ParallelDims& dims, std::vector<int64_t> ranks);

  /// The ranks that divide the rows of a batch, for `shard_batch`.
  DeviceMesh batch() const;
  /// The ranks that divide each sequence, for ContextParallel.
  DeviceMesh sequence() const;
  /// The ranks that divide a layer's features, for `parallelize_module`. Between layers they divide
  /// the sequence.
  DeviceMesh tensor() const;
  /// The ranks that replicate and that shard each weight, for `replicate` and `fully_shard`. Those
  /// of one sequence are among the latter.
  DeviceMesh weights() const;
  bool shards_weights() const;

  /// The neighbouring ranks that divide a layer's experts, for ExpertParallel.
  DeviceMesh experts() const;
  /// What is left of `tensor()` and of `weights()` among the ranks that hold the same experts.
  DeviceMesh expert_tensor() const;
  DeviceMesh expert_weights() const;

 private:
  DeviceMesh mesh_;
};

namespace detail {

/// Throws unless `ep` divides the number of ranks.
void check_expert_degree(const ParallelDims& dims);

}  // namespace detail
}  // namespace tessera
