#pragma once

#include <tessera/dtensor/rule.h>

namespace tessera::detail {

/// For a call of `mm`, `addmm` or `bmm`, a kernel that is faster on this processor than LibTorch's
/// own, or none.
Rule::Kernel faster_product(const OpCall& call);

}  // namespace tessera::detail
