#include <ATen/Context.h>

#include <tessera/dtensor/kernels/choice.h>
#include <tessera/dtensor/support/error.h>

namespace tessera::detail {

CpuKernels CpuKernels::choose() {
  const char* variable = std::getenv("TESSERA_MATMUL");
  if (const std::string_view asked = variable != nullptr ? variable : ""; !asked.empty()) {
    TESSERA_CHECK(asked == "tessera" || asked == "onednn" || asked == "blas",
                  "TESSERA_MATMUL must be tessera, onednn or blas, not \"{}\".", asked);
    return {.uses_own = asked == "tessera",
            .onednn_for_linear = asked == "onednn",
            .onednn_for_others = asked == "onednn"};
  }
#if defined(__x86_64__)
  // MKL is slow on AMD processors. Without AVX-512, bf16 and fp16 products are ten times slower
  // than fp32.
  const bool is_amd = __builtin_cpu_is("amd");
  const bool has_avx512 = __builtin_cpu_supports("avx512f");
  return {.uses_own = is_amd && has_avx512,
          .onednn_for_linear = is_amd && at::hasMKLDNN() && __builtin_cpu_supports("avx2"),
          .widens_halves = !has_avx512};
#else
  return {};
#endif
}

}  // namespace tessera::detail
