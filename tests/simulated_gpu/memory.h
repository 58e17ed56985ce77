#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>

// Device memory is host memory at an address that faults, until it is translated back.
namespace tessera::simulated_gpu {

c10::DeviceAllocator& device_allocator();
c10::Allocator& pinned_allocator();
bool is_pinned(const void* address);
c10::Device device_of_address(const void* address);

/// Lends tensors of one device to the host, and takes results back. Aliases stay aliases.
class Loan {
 public:
  explicit Loan(c10::Device device) : device_(device) {}

  /// The same memory, as the host's. Anything that is the host's already is returned as it is.
  at::Tensor to_host(const at::Tensor& tensor);
  c10::Storage to_host(const c10::Storage& storage);
  /// For a tensor that was lent, its original, which takes on any new shape or memory.
  at::Tensor to_device(const at::Tensor& tensor);

 private:
  c10::Storage to_device(const c10::Storage& storage);

  c10::Device device_;
  /// The device's, and then the host's.
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors_;
};

}  // namespace tessera::simulated_gpu
