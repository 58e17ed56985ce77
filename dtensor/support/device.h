#pragma once

#include <ATen/core/Tensor.h>

namespace tessera::detail {

/// Moves a plain tensor without stalling the host, which a copy from pageable memory would.
inline at::Tensor send_to(c10::Device device, const at::Tensor& tensor) {
  if (!tensor.is_cpu() || device.is_cpu()) {
    return tensor.to(device);
  }
  return tensor.pin_memory().to(device, tensor.scalar_type(), /*non_blocking=*/true);
}

}  // namespace tessera::detail
