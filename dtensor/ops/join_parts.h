#pragma once

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/layout/layout.h>

namespace tessera::detail {

/// `DistributedTensor::from_local`. `averaged` is as for `wrap_shard`.
at::Tensor join_parts(const at::Tensor& local, const DeviceMesh& mesh, const Placements& placements,
                      const FromLocalOptions& options, AxisMask averaged = 0);

}  // namespace tessera::detail
