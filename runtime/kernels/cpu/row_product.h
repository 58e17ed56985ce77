#pragma once

#include <tessera/runtime/kernels/cpu/matrix.h>

namespace tessera::detail {

/// `result = row * right`, on LibTorch's threads, as a Linear computes for one token. The elements
/// of `row`, and those of each column of `right`, are adjacent in memory. The order of each sum
/// depends on the inner size alone.
void multiply_row(float* result, const float* row, const Matrix& right);

}  // namespace tessera::detail
