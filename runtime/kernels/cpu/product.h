#pragma once

#include <tessera/runtime/kernels/cpu/matrix.h>

namespace tessera::detail {

/// `result = left * right`, or `+=` if it `adds`, on this thread. No size may be zero, and a row of
/// `result` is adjacent in memory. The order of each sum depends on the inner size alone, so rows
/// and columns get the same bits however they are divided among ranks and threads.
void multiply(const Matrix& result, const Matrix& left, const Matrix& right, bool adds = false);

/// The same on LibTorch's threads.
void multiply_in_parallel(const Matrix& result, const Matrix& left, const Matrix& right,
                          bool adds = false);

}  // namespace tessera::detail
