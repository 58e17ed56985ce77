#pragma once

namespace tessera::detail {

/// By default glibc returns a step's tensors to the kernel, and the next step faults them in again.
void keep_freed_memory();

}  // namespace tessera::detail
