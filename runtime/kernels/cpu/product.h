#pragma once

#include <limits>

#include <tessera/runtime/kernels/cpu/matrix.h>

namespace tessera::detail {

struct ProductOptions {
  float scale = 1;
  /// Adds to the result, in place of overwriting it.
  bool adds = false;
  /// The terms that are summed before they join the result. Fewer are slower, and more accurate.
  int64_t longest_sum = std::numeric_limits<int32_t>::max();
};

/// `result = left * right`, on this thread. No size may be zero, and a row of `result` is adjacent
/// in memory. The order of each sum depends on the inner size alone, so rows and columns get the
/// same bits however they are divided among ranks and threads.
void multiply(const Matrix& result, const Matrix& left, const Matrix& right,
              const ProductOptions& options = {});

/// The same on LibTorch's threads.
void multiply_in_parallel(const Matrix& result, const Matrix& left, const Matrix& right,
                          const ProductOptions& options = {});

}  // namespace tessera::detail
