#pragma once

#include <tessera/runtime/comm/backend.h>

namespace tessera::testing {

/// Runs collectives of random kinds and sizes, uneven and empty ones included, with random delays.
/// Every element is compared with its closed form, and the first wrong one throws.
void run_mixed_collectives(detail::Backend& backend, int64_t self, int64_t members, int64_t count);

}  // namespace tessera::testing
