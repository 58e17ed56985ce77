#pragma once

#include <tessera/testing/check_rule.h>

// The steps of `check_rule`, which the library's own suites use too. This header is not installed.

namespace tessera::testing {

/// Runs `computation` on the plain `inputs` and on `distributed`, the same values laid out somehow.
/// Empty if they agree on the results, on any writes to the inputs, and on the gradients of those
/// that require one.
std::string compare_with_unsharded(const Computation& computation, const Tensors& inputs,
                                   const Tensors& distributed, Tolerance tolerance = {});

/// Lays a tensor out with parts that really differ where it is Partial, unlike `distribute_tensor`.
/// The values that the parts reduce to may differ from `tensor` by rounding.
DistributedTensor scatter_parts(const at::Tensor& tensor, const DeviceMesh& mesh,
                                const Placements& placements);

}  // namespace tessera::testing
