#pragma once

#include <tessera/runtime/kernels/cuda/launch.h>
#include <tessera/runtime/kernels/table.h>

namespace tessera::detail::gpu {

/// What runs the bodies: CUDA, or a simulation of it.
struct Launcher {
  /// Where a body finds the tensor's first element.
  void* (*address_of)(const at::Tensor& tensor);
  void (*launch)(c10::Device device, const AnyBody& body);
};

/// Adds the kernels for `at::kCUDA`. They take fp32, bf16 and fp16, and leave the rest to the
/// portable versions. A process has one launcher.
void add_kernels(KernelTable& table, Launcher launcher);

/// The same with CUDA itself. It does nothing in a build without CUDA.
void add_kernels_if_built(KernelTable& table);

}  // namespace tessera::detail::gpu
