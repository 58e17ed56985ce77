#pragma once

#include <ATen/core/Tensor.h>

namespace tessera::detail {

/// Moves a plain tensor without stalling the host, which a copy from pageable memory would.
inline at::Tensor send_to(c10::Device device, const at::Tensor& tensor) {
  if (!tensor.is_cpu() || device.is_cpu()) {
    return tensor.to(device);
  }
  // The GPU reads it later, so memory that the host may write by then is copied first.
  const auto pinned = tensor.is_pinned()
                          ? tensor
                                .new_empty_strided(tensor.sizes(), tensor.strides(),
                                                   tensor.options().pinned_memory(true))
                                .copy_(tensor)
                          : tensor.pin_memory();
  return pinned.to(device, tensor.scalar_type(), /*non_blocking=*/true);
}

}  // namespace tessera::detail
