#include <tessera/runtime/kernels/cpu/kernels.h>
#include <tessera/runtime/kernels/cuda/kernels.h>
#include <tessera/runtime/kernels/table.h>

namespace tessera::detail {

KernelTable& kernel_table() {
  // Filled on first use, since a static library's initialisers may be left out of a program.
  static auto* const table = [] {
    auto* kernels = new KernelTable;
    add_cpu_products(*kernels);
    add_cpu_attention(*kernels);
    add_cpu_fused_ops(*kernels);
    add_cpu_swiglu(*kernels);
    add_cpu_squares(*kernels);
    add_cpu_cross_entropy(*kernels);
    add_cpu_adam(*kernels);
    add_cpu_random_values(*kernels);
    gpu::add_kernels_if_built(*kernels);
    return kernels;
  }();
  return *table;
}

}  // namespace tessera::detail
