#pragma once

#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/runtime/support/tensors.h>

// For ops that lay out their operands themselves, and then compute on plain shards.
namespace tessera::detail {

/// The mesh of the first of these tensors that is distributed, if any is.
std::optional<DeviceMesh> common_mesh_of(std::initializer_list<at::Tensor> tensors);

/// The layout that an op on the grid of `mesh` finds: nothing is Partial or storage-only.
Layout layout_in_use(const at::Tensor& tensor, const DeviceMesh& mesh);

/// This rank's part of a weight under `spec`, in `dtype`, without autograd history. FSDP gathers
/// it.
at::Tensor shard_in_use(const at::Tensor& weight, const Spec& spec, at::ScalarType dtype);

/// The gradient of `weight`, of which this rank has the part `shard` under `spec`. It is plain if
/// the weight is.
at::Tensor gradient_for(const at::Tensor& weight, const at::Tensor& shard, const SpecPtr& spec);

}  // namespace tessera::detail
