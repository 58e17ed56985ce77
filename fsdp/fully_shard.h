#pragma once

#include <torch/nn/module.h>

#include <tessera/dtensor/device_mesh.h>
#include <tessera/plans/gradient_sync.h>

namespace tessera {

namespace detail {
class Unit;
}

struct FullyShardOptions {
  /// If false, the unit stays gathered from its first use until backward ends. That saves one
  /// all-gather a step, and costs its full size in memory.
  bool reshard_after_forward = true;
  /// The dim along which a parameter is sharded. By default it is 0.
  std::function<int64_t(const at::Tensor& parameter)> shard_dim;
  /// Parameters that stay whole, or as a plan has sharded them. Their gradients are still summed.
  std::vector<at::Tensor> ignored;
  /// On a GPU, keeps the shards, their gradients and their optimizer state in pinned host memory,
  /// where the optimizer then runs. The mesh must shard over two ranks or more.
  bool offload = false;
};

/// The parameters of one call of `fully_shard`, which are gathered and reduced together.
class ShardedUnit {
 public:
  /// All-gathers the parameters now, and keeps them gathered until `reshard`. Every rank must call
  /// it.
  void unshard() const;
  /// Frees the gathered copies. Every rank must call it.
  void reshard() const;

 private:
  friend ShardedUnit fully_shard(torch::nn::Module& module, const DeviceMesh& mesh,
                                 const FullyShardOptions& options);

  explicit ShardedUnit(std::shared_ptr<detail::Unit> unit) : unit_(std::move(unit)) {}

  std::shared_ptr<detail::Unit> unit_;
};

/// Shards, in place, the parameters of `module` that no earlier call has taken: so call it on each
/// block, and then on the root. On a mesh of two axes they are replicated along the first and
/// sharded along the second. It comes after `parallelize_module`, and divides what that left.
///
/// A unit is gathered when an op first uses one of its parameters, whatever holds the module, and
/// at most two are kept. Split the batch over the same mesh with `shard_batch`.
ShardedUnit fully_shard(torch::nn::Module& module, const DeviceMesh& mesh,
                        const FullyShardOptions& options = {});

struct ReplicateOptions {
  /// Gradients are summed during backward, whenever this many bytes of them are ready.
  int64_t bucket_bytes = int64_t{25} << 20;
};

/// Plain data parallelism: replicates over `mesh` the parameters of `module` that no earlier call
/// of `fully_shard` or `replicate` has taken, and all-reduces their gradients in buckets.
void replicate(torch::nn::Module& module, const DeviceMesh& mesh,
               const ReplicateOptions& options = {});

}  // namespace tessera
