#pragma once

#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <unistd.h>

namespace tessera::detail {

/// LLVM's OpenMP marks each process with a file in /dev/shm, which a killed process would leave.
inline void remove_openmp_mark() {
  // This starts OpenMP, if nothing has yet.
  at::get_num_threads();
  unlink(fmt::format("/dev/shm/__KMP_REGISTERED_LIB_{}_{}", getpid(), getuid()).c_str());
}

}  // namespace tessera::detail
