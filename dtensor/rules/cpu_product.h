#pragma once

#include <tessera/dtensor/rules/rule.h>

namespace tessera::detail {

/// For a call of `mm` or `addmm`, a kernel that is faster on this processor than LibTorch's own, or
/// none. The choice follows the processor and not a timing, so that the replicas on a host compute
/// the same bits.
Rule::Kernel faster_product(const OpCall& call);

}  // namespace tessera::detail
