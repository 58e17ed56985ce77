#pragma once

#include <tessera/plans/parameters.h>

namespace tessera::detail {

/// A plan gives each parameter memory of its own, so an update to one would miss a parameter or
/// a buffer that shared it. Tensors that merely lie side by side, or interleave, are let through.
void refuse_shared_memory(const std::vector<NamedParameter>& tensors, std::string_view operation);

}  // namespace tessera::detail
