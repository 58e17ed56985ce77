#pragma once

#include <tessera/dtensor/distributed_tensor.h>

// Factories of distributed tensors. Each allocates only this rank's shard, on the world's device
// unless `options` names one.
namespace tessera {

DistributedTensor empty(at::IntArrayRef sizes, const DeviceMesh& mesh, const Placements& placements,
                        const at::TensorOptions& options = {});
DistributedTensor zeros(at::IntArrayRef sizes, const DeviceMesh& mesh, const Placements& placements,
                        const at::TensorOptions& options = {});
DistributedTensor ones(at::IntArrayRef sizes, const DeviceMesh& mesh, const Placements& placements,
                       const at::TensorOptions& options = {});
DistributedTensor full(at::IntArrayRef sizes, const at::Scalar& value, const DeviceMesh& mesh,
                       const Placements& placements, const at::TensorOptions& options = {});

/// Values depend on the seed and the call, and never on the mesh or the placements.
DistributedTensor rand(at::IntArrayRef sizes, const DeviceMesh& mesh, const Placements& placements,
                       const at::TensorOptions& options = {});
DistributedTensor randn(at::IntArrayRef sizes, const DeviceMesh& mesh, const Placements& placements,
                        const at::TensorOptions& options = {});

}  // namespace tessera
