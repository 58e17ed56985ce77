#pragma once

#include <tessera/dtensor/tensor/state.h>

namespace tessera::detail {

/// Gives `gradient` the data of `moved`, which has the same values in another layout. `home` is the
/// parameter's spec. If other tensors view the gradient's memory in that layout, the values are
/// copied back there once the gradient has that layout again, so the views stay valid.
void relocate_gradient(const at::Tensor& gradient, const at::Tensor& moved, const Spec& home);

}  // namespace tessera::detail
