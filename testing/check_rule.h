#pragma once

#include <tessera/runtime/support/tensors.h>
#include <tessera/testing/assertions.h>

namespace tessera::testing {

using Computation = std::function<Tensors(const Tensors& inputs)>;

/// Checks the rules of the ops in `computation` against the unsharded ops, for every combination of
/// Replicate, Shard and Partial of `inputs` on `mesh`, or for `most_cases` of them.
/// Empty if all agree, and otherwise the first case that does not. Every rank must call it.
std::string check_rule(const Computation& computation, const Tensors& inputs,
                       const DeviceMesh& mesh, Tolerance tolerance = {}, int64_t most_cases = 512);

}  // namespace tessera::testing
