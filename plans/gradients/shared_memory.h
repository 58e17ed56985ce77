#pragma once

#include <tessera/plans/gradients/parameters.h>

namespace tessera::detail {

/// A plan gives each parameter memory of its own, so an update to one would miss a parameter or
/// a buffer that shared it. Two dense parameters are refused at once. Other pairs, which serve
/// inference well, are refused at the first gradient. Tensors that merely interleave are let
/// through.
void refuse_shared_memory(const std::vector<NamedParameter>& parameters,
                          const std::vector<NamedParameter>& buffers, std::string_view operation);

}  // namespace tessera::detail
