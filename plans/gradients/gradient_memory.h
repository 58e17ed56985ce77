#pragma once

#include <tessera/dtensor/tensor/state.h>

namespace tessera::detail {

/// Makes `gradient` stand for `moved`, which has its values in another layout. If it is laid out as
/// `home` is, and other tensors see its memory, it returns to that memory with that layout.
void relocate_gradient(const at::Tensor& gradient, const at::Tensor& moved, const Spec& home);

}  // namespace tessera::detail
