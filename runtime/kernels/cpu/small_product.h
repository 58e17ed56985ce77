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

/// The columns of a small product come in multiples of this, which are whole vectors in every set
/// of instructions.
inline constexpr int64_t kColumnUnit = 16;

/// `multiply` for operands that are in the core's cache already, and so are not worth packing.
/// `left` may have any strides. A row of `right` or of `result` is adjacent in memory, and is a
/// multiple of `kColumnUnit` long.
void multiply_small(const Matrix& result, const Matrix& left, const Matrix& right,
                    const ProductOptions& options = {});

}  // namespace tessera::detail
