#pragma once

#include <cstdint>

namespace tessera::detail {

enum class Instructions : uint8_t { Portable, Avx2, Avx512 };

/// Those that this folder's kernels use. They are LibTorch's, so ATEN_CPU_CAPABILITY limits both.
/// Tests lower them, to reach every version of a kernel.
Instructions& instructions();

/// Which of LibTorch's CPU kernels are replaced. The choice follows the processor and not a timing,
/// so that the replicas on a host compute the same bits. TESSERA_MATMUL overrides it.
struct CpuKernels {
  static CpuKernels choose();

  /// This folder's, for fp32 products, and for attention and cross entropy.
  bool own_products = false;
  bool own_softmax = false;
  /// For fp32 products of two matrices, and only when TESSERA_MATMUL asks for it.
  bool onednn_products = false;
  /// Whether products in these dtypes are computed as fp32 ones.
  bool widens_bf16 = false;
  bool widens_fp16 = false;
};

}  // namespace tessera::detail
