#pragma once

#include <tessera/dtensor/dispatch/decision.h>

// Checks of an op's values, which run on every call, since a cached decision knows no values.
namespace tessera::detail {

/// Claims that all ranks have the same plain operands, numbers, seed and frozen parameters, and
/// throws for a use of a parameter that cannot give the result of one process. Returns the
/// `unclaimed_numbers` of the results.
uint64_t check_operands(const OpEntry& entry, const Decision& decision, const Stack& stack);

/// While the result lives, the grid counts as that of a pipeline stage that lacks some parameters,
/// so LibTorch's `clip_grad_norm_` is refused on it.
[[nodiscard]] std::shared_ptr<void> mark_as_stage(const Grid& grid);

}  // namespace tessera::detail
