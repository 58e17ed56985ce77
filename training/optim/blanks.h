#pragma once

#include <ATen/core/Tensor.h>

// A frozen parameter has optimizer state like any other, so that a checkpoint fits whatever is
// frozen when it loads. Until something writes to that state it is blank: zeros that take no
// memory, and no room on disk.
namespace tessera::detail {

/// Zeros that are laid out as `model` is. If that is plain, they are on the host.
at::Tensor blank_like(const at::Tensor& model);
/// Whether `blank_like` made the tensor, and it still holds nothing.
bool is_blank(const at::Tensor& tensor);

}  // namespace tessera::detail
