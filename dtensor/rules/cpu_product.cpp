#include <ATen/ATen.h>

#include <tessera/dtensor/kernels/choice.h>
#include <tessera/dtensor/kernels/product.h>
#include <tessera/dtensor/rules/cpu_product.h>
#include <tessera/dtensor/support/memory_meter.h>

namespace tessera::detail {
namespace {

at::Tensor left_of(const OpCall& call) {
  return call.tensor(call.has("mat1") ? "mat1" : "self");
}

/// Whether the shards make a product with elements, to which one row at most is added as it is.
bool is_linear_map(const OpCall& call) {
  const auto left = left_of(call);
  const auto right = call.tensor("mat2");
  const auto is_one = [&](const char* name) { return call[name].toScalar().equal(1); };
  return left.numel() > 0 && right.numel() > 0 && left.size(1) == right.size(0) && !skips_values &&
         (!call.has("mat1") || (call.tensor().sizes() == right.sizes().slice(1) &&
                                !call.tensor().is_neg() && is_one("alpha") && is_one("beta")));
}

void multiply_with_own_kernel(OpCall& call) {
  if (!is_linear_map(call)) {
    call.run();
    return;
  }
  const auto left = left_of(call);
  const auto right = call.tensor("mat2");
  const auto result = left.new_empty({left.size(0), right.size(1)});
  const bool has_bias = call.has("mat1");
  if (has_bias) {
    result.copy_(call.tensor());
  }
  multiply_in_parallel(Matrix::of(result), Matrix::of(left), Matrix::of(right), {.adds = has_bias});
  call.finish({result});
}

void multiply_with_onednn(OpCall& call) {
  static const auto linear =
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  const auto right = call.tensor("mat2");
  if (!is_linear_map(call) || !right.is_non_overlapping_and_dense()) {
    call.run();
    return;
  }
  const auto bias = call.has("mat1") ? call.tensor() : at::Tensor();
  torch::jit::Stack stack{left_of(call),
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
  const auto kernels = CpuKernels::choose();
  if (at::isReducedFloatingType(left.scalar_type()) && kernels.widens_halves) {
    return multiply_in_fp32;
  }
  if (left.scalar_type() != at::kFloat) {
    return nullptr;
  }
  if (kernels.uses_own) {
    return multiply_with_own_kernel;
  }
  const bool is_linear_layer = right.stride(0) == 1;
  const bool switches = is_linear_layer ? kernels.onednn_for_linear : kernels.onednn_for_others;
  return switches ? multiply_with_onednn : nullptr;
}

}  // namespace tessera::detail
