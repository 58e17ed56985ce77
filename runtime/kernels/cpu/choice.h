#pragma once

#include <cstdint>

namespace tessera::detail {

enum class Instructions : uint8_t { Portable, Avx2, Avx512 };

/// The instruction set that this folder's kernels use. It is LibTorch's, so ATEN_CPU_CAPABILITY
/// limits both. Tests lower it, to reach every version of a kernel.
Instructions& instructions();

/// Which of LibTorch's CPU kernels are replaced. The choice follows the processor and not a timing,
/// so that the replicas on a host compute the same bits. TESSERA_MATMUL overrides it.
struct CpuKernels {
  static CpuKernels choose();

  /// Whether our kernels run fp32 matrix products, attention and cross entropy.
  bool prefers_own = false;
  /// Products with fewer rows, columns or terms than this stay LibTorch's, unless they have one
  /// row.
  int64_t smallest_own_side = 0;
  /// Whether oneDNN runs fp32 products of two matrices. Only TESSERA_MATMUL turns it on.
  bool onednn_products = false;
  /// Whether products in these dtypes are computed as fp32 ones.
  bool widens_bf16 = false;
  bool widens_fp16 = false;
};

}  // namespace tessera::detail
