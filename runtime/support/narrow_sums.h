#pragma once

#include <c10/core/ScalarType.h>

namespace tessera::detail {

/// The dtype of the Autocast that this thread is under, or else fp32. Each rank's partial sum may
/// be rounded to it before the ranks reduce them. LibTorch's own autocast flag cannot serve, since
/// it is off while autocast converts operands.
inline thread_local c10::ScalarType narrow_sum_dtype = c10::kFloat;

}  // namespace tessera::detail
