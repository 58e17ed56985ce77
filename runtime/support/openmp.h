#pragma once

namespace tessera::detail {

/// Starts OpenMP, if nothing has yet. It then removes the marker file that LLVM's OpenMP makes in
/// /dev/shm, which a killed process would leave behind.
void start_openmp();

}  // namespace tessera::detail
