#pragma once

#include <tessera/runtime/kernels/table.h>

// Each of these adds some of the CPU's kernels to the table.
namespace tessera::detail {

void add_cpu_products(KernelTable& table);
void add_cpu_attention(KernelTable& table);
void add_cpu_fused_ops(KernelTable& table);
void add_cpu_swiglu(KernelTable& table);
void add_cpu_squares(KernelTable& table);
void add_cpu_cross_entropy(KernelTable& table);
void add_cpu_adam(KernelTable& table);
void add_cpu_random_values(KernelTable& table);

}  // namespace tessera::detail
