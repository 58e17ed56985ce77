// Runs Tessera's own CUDA kernels as their host twins, and counts the device's ops.

#include <atomic>

#include <tessera/runtime/kernels/cuda/kernels.h>

#include "simulated_gpu/memory.h"
#include "simulated_gpu/simulation.h"

namespace tessera::simulated_gpu {
namespace {

std::atomic<int64_t> device_ops = 0;
thread_local int open_device_ops = 0;

void* host_address_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cuda(), "a kernel was given a tensor on ", tensor.device(), ".");
  return Loan(tensor.device()).to_host(tensor).data_ptr();
}

void launch_twin(c10::Device /*device*/, const detail::gpu::AnyBody& body) {
  const DeviceOp op;
  detail::gpu::launch_on_host(body);
}

}  // namespace

DeviceOp::DeviceOp() {
  device_ops += open_device_ops++ == 0 ? 1 : 0;
}

DeviceOp::~DeviceOp() {
  --open_device_ops;
}

int64_t count_device_ops() {
  return device_ops;
}

void install_own_kernels() {
  detail::gpu::add_kernels(detail::kernel_table(), {host_address_of, launch_twin});
}

}  // namespace tessera::simulated_gpu
