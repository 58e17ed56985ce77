#pragma once

// The steps of a softmax over one row of fp32 values.

#include <span>

namespace tessera::detail {

/// The row's largest value, ignoring NaNs. It is never -inf, so it can always be subtracted.
float softmax_shift(std::span<const float> row);

/// The sum of `exp(row - shift)`. If there is a `result`, which may be the row itself, it gets each
/// term times `scale`. Terms below 2e-38 are zero.
double exponentiate(std::span<const float> row, float shift, float* result = nullptr,
                    float scale = 1);

}  // namespace tessera::detail
