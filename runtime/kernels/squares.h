#pragma once

#include <tessera/runtime/support/tensors.h>

namespace tessera::detail {

/// The sum of the squares of all the elements of tensors on the host, as a 0-dim double.
at::Tensor sum_of_squares_by_ops(const Tensors& tensors);

}  // namespace tessera::detail
