#include <ATen/Version.h>

#include <tessera/runtime/kernels/cpu/choice.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {

Instructions& instructions() {
  static auto in_use = [] {
    const auto name = at::get_cpu_capability();
    if (name == "AVX512") {
      return Instructions::Avx512;
    }
    return name == "AVX2" ? Instructions::Avx2 : Instructions::Portable;
  }();
  return in_use;
}

CpuKernels CpuKernels::choose() {
  const char* variable = std::getenv("TESSERA_MATMUL");
  if (const std::string_view asked = variable != nullptr ? variable : ""; !asked.empty()) {
    TESSERA_CHECK(asked == "tessera" || asked == "onednn" || asked == "blas",
                  "TESSERA_MATMUL must be tessera, onednn or blas, not \"{}\".", asked);
    const bool is_own = asked == "tessera";
    return {.prefers_own = is_own,
            .onednn_products = asked == "onednn",
            .widens_bf16 = is_own,
            .widens_fp16 = is_own};
  }
#if defined(__x86_64__)
  // MKL is slow on AMD processors. On Ice Lake it is a little slower than ours, except for thin
  // matrices. Products in half precision are three to forty times slower than in fp32 where the
  // processor has no instructions for them.
  const bool is_amd = __builtin_cpu_is("amd");
  const bool has_bf16 = __builtin_cpu_supports("avx512bf16");
  const bool is_like_ice_lake = instructions() == Instructions::Avx512 && !has_bf16;
  return {.prefers_own = is_amd ? instructions() >= Instructions::Avx2 : is_like_ice_lake,
          .smallest_own_side = is_amd ? 0 : 64,
          .widens_bf16 = !has_bf16,
          .widens_fp16 = is_amd || !has_bf16};
#else
  return {};
#endif
}

}  // namespace tessera::detail
