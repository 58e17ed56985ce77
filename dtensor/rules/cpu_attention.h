#pragma once

#include <tessera/dtensor/rule.h>

namespace tessera::detail {

/// For a call of LibTorch's fused CPU attention or its backward, a kernel that is faster on this
/// processor, or none.
Rule::Kernel faster_attention(const OpCall& call);

}  // namespace tessera::detail
