#pragma once

namespace tessera::detail {

/// Starts OpenMP, if nothing has yet, and removes the file in /dev/shm with which LLVM's marks a
/// process, since a killed process would leave it.
void start_openmp();

}  // namespace tessera::detail
