#pragma once

#include <tessera/dtensor/distributed_tensor.h>

namespace tessera {

/// A style's boundary on a mesh of one axis. It moves `tensor` to `placement`, or leaves it where
/// it is if there is none, and in backward brings the gradient to where `tensor` was. It does so
/// even when the forward moves nothing: that is where a column layer's input gradient is summed.
///
/// A write to the result reaches `tensor`, as it would in one process. Other axes are left alone.
/// If this axis already shards the dim that a Shard without options names, each rank keeps the
/// indices that it has.
at::Tensor pin_layout(const at::Tensor& tensor, const DeviceMesh& mesh,
                      const std::optional<Placement>& placement = std::nullopt);

namespace detail {

/// `pin_layout` to Replicate, except that layers that are given the same tensor share one boundary.
at::Tensor pin_shared(const at::Tensor& tensor, const DeviceMesh& mesh, const void* layer);
/// Frees the replicated input that `pin_shared` keeps for the next layer.
void forget_shared_boundary();

/// Acts as `pin_layout` to Replicate, but keeps only the shard, which is gathered again at each
/// use.
at::Tensor pin_as_shard(const at::Tensor& tensor, const DeviceMesh& mesh);

}  // namespace detail
}  // namespace tessera
