#pragma once

#include <tessera/dtensor/dispatch/op_entry.h>

namespace tessera::detail {

/// What runs on the shards in place of LibTorch's kernel, if the kernel table has something for
/// this op. `call` has the global tensors. The answer does not depend on the op's rule.
Rule::Kernel choose_local_kernel(const OpEntry& entry, const OpCall& call);

}  // namespace tessera::detail
