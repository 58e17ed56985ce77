#pragma once

#include <tessera/dtensor/ops/aliases.h>
#include <tessera/runtime/support/tensors.h>

namespace tessera::detail {

/// The autograd graph that the function of `local_map` makes. Where it leads to a tensor that the
/// function has captured, each rank has only its own part of that tensor's gradient.
class LocalGraph {
 public:
  /// Made just before the function runs. Its results differ by rank along `axes`.
  LocalGraph(DeviceMesh mesh, AxisMask axes);

  /// Adds hooks that all-reduce the captured tensors' gradients in backward. Returns their number.
  int64_t sum_captured_gradients(const Tensors& results, const std::vector<Loan>& inputs) const;

 private:
  DeviceMesh mesh_;
  AxisMask axes_;
  /// The number that autograd gives to the function's first node.
  uint64_t first_node_;
};

}  // namespace tessera::detail
