#pragma once

#include <tessera/testing/assertions.h>

namespace tessera::testing {

using Tensors = std::vector<at::Tensor>;
using Computation = std::function<Tensors(const Tensors& inputs)>;

/// Runs `computation` on the plain `inputs` and on `distributed`, the same values laid out somehow.
/// Empty if they agree on the results, on any writes to the inputs, and on the gradients of those
/// that require one.
std::string compare_with_unsharded(const Computation& computation, const Tensors& inputs,
                                   const Tensors& distributed, Tolerance tolerance = {});

/// Lays a tensor out with parts that really differ where it is Partial, unlike `distribute_tensor`.
/// The values that the parts reduce to may differ from `tensor` by rounding.
DistributedTensor scatter_parts(const at::Tensor& tensor, const DeviceMesh& mesh,
                                const Placements& placements);

/// Checks the rules of the ops in `computation` against the unsharded ops, for every combination of
/// Replicate, Shard and Partial of `inputs` on `mesh`, or for `most_cases` of them.
/// Empty if all agree, and otherwise the first case that does not. Every rank must call it.
std::string check_rule(const Computation& computation, const Tensors& inputs,
                       const DeviceMesh& mesh, Tolerance tolerance = {}, int64_t most_cases = 512);

}  // namespace tessera::testing
