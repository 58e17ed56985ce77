#pragma once

#include <c10/core/ScalarType.h>

namespace tessera::detail {

/// The dtype of the Autocast that this thread is under. The parts of a sum may be rounded to it one
/// by one. LibTorch's own flag cannot tell, since it is off while autocast converts operands.
inline thread_local c10::ScalarType narrow_sum_dtype = c10::kFloat;

}  // namespace tessera::detail
