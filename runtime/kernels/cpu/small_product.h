#pragma once

#include <tessera/runtime/kernels/cpu/product.h>

namespace tessera::detail {

/// The columns of a small product come in multiples of this, which are whole vectors in every set
/// of instructions.
inline constexpr int64_t kColumnUnit = 16;

/// `multiply` for operands that are in the core's cache already, and so are not worth packing.
/// `left` may have any strides. A row of `right` or of `result` is adjacent in memory, and is a
/// multiple of `kColumnUnit` long.
void multiply_small(const Matrix& result, const Matrix& left, const Matrix& right,
                    const ProductOptions& options = {});

}  // namespace tessera::detail
