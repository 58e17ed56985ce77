#include <ATen/ATen.h>

#include <tessera/dtensor/rules/cpu_product.h>
#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/support/memory_meter.h>

namespace tessera::detail {
namespace {

struct Kernels {
  /// For fp32 products with a transposed matrix, as in a Linear's forward pass, and for the rest.
  bool onednn_for_linear = false;
  bool onednn_for_others = false;
  bool widens_halves = false;
};

/// On AMD processors MKL is slower than oneDNN: for all products with AVX-512, and otherwise for a
/// Linear's. Without AVX-512, LibTorch's bf16 and fp16 products are ten times slower than fp32.
Kernels choose_kernels() {
  const char* variable = std::getenv("TESSERA_MATMUL");
  if (const std::string_view asked = variable != nullptr ? variable : ""; !asked.empty()) {
    TESSERA_CHECK(asked == "onednn" || asked == "blas",
                  "TESSERA_MATMUL must be onednn or blas, not \"{}\".", asked);
    return {.onednn_for_linear = asked == "onednn", .onednn_for_others = asked == "onednn"};
  }
#if defined(__x86_64__)
  const bool is_amd = at::hasMKLDNN() && __builtin_cpu_is("amd");
  const bool has_avx512 = __builtin_cpu_supports("avx512f");
  return {.onednn_for_linear = is_amd && __builtin_cpu_supports("avx2"),
          .onednn_for_others = is_amd && has_avx512,
          .widens_halves = !has_avx512};
#else
  return {};
#endif
}

at::Tensor left_of(const OpCall& call) {
  return call.tensor(call.has("mat1") ? "mat1" : "self");
}

void multiply_with_onednn(OpCall& call) {
  static const auto linear =
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  const auto left = left_of(call);
  const auto right = call.tensor("mat2");
  const auto bias = call.has("mat1") ? call.tensor() : at::Tensor();
  const bool adds_a_row =
      !bias.defined() || (bias.sizes() == right.sizes().slice(1) && !bias.is_neg() &&
                          call["alpha"].toScalar().equal(1) && call["beta"].toScalar().equal(1));
  if (left.numel() == 0 || right.numel() == 0 || left.size(1) != right.size(0) ||
      !right.is_non_overlapping_and_dense() || !adds_a_row || skips_values) {
    call.run();
    return;
  }
  torch::jit::Stack stack{left,
                          right.t(),
                          bias.defined() ? c10::IValue(bias.contiguous()) : c10::IValue(),
                          "none",
                          c10::List<std::optional<at::Scalar>>(),
                          ""};
  linear.callBoxed(&stack);
  call.finish({stack[0].toTensor()});
}

/// The same sums in fp32 and one rounding, as in LibTorch's own kernel.
void multiply_in_fp32(OpCall& call) {
  const auto dtype = call.tensor().scalar_type();
  for (const char* name : {"self", "mat1", "mat2"}) {
    if (call.has(name)) {
      call.set(name, call.tensor(name).to(at::kFloat));
    }
  }
  call.finish({call.run()[0].to(dtype)});
}

}  // namespace

Rule::Kernel faster_product(const OpCall& call) {
  // Below this many elements in each operand, setting up costs more than it saves.
  constexpr int64_t kSmallestOperand = 1 << 13;
  const auto left = left_of(call);
  const auto right = call.tensor("mat2");
  const auto suits = [&](const at::Tensor& operand) {
    return operand.is_cpu() && operand.dim() == 2 && operand.numel() >= kSmallestOperand &&
           !operand.is_neg() && operand.scalar_type() == call.tensor().scalar_type();
  };
  if (!suits(left) || !suits(right) || call.has("out_dtype") || call.schema().is_mutable()) {
    return nullptr;
  }
  const auto kernels = choose_kernels();
  if (at::isReducedFloatingType(left.scalar_type()) && kernels.widens_halves) {
    return multiply_in_fp32;
  }
  const bool is_linear_layer = right.stride(0) == 1;
  const bool switches = is_linear_layer ? kernels.onednn_for_linear : kernels.onednn_for_others;
  return left.scalar_type() == at::kFloat && switches ? multiply_with_onednn : nullptr;
}

}  // namespace tessera::detail
