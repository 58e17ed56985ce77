#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <tessera/dtensor/rules/cpu_product.h>
#include <tessera/runtime/kernels/cpu/choice.h>
#include <tessera/runtime/kernels/cpu/product.h>
#include <tessera/runtime/support/memory_meter.h>
#include <tessera/runtime/support/parallel.h>

namespace tessera::detail {
namespace {

/// Computes a call on fp32 shards.
using Product = at::Tensor (*)(OpCall& call);

at::Tensor left_of(const OpCall& call) {
  return call.tensor(call.has("mat1") ? "mat1" : "self");
}

/// Whether the shards make a product with elements, to which one row at most is added as it is.
bool is_linear_map(const OpCall& call) {
  const auto left = left_of(call);
  const auto right = call.tensor("mat2");
  const auto is_one = [&](const char* name) { return call[name].toScalar().equal(1); };
  return left.numel() > 0 && right.numel() > 0 && left.size(-1) == right.size(-2) &&
         !left.is_neg() && !right.is_neg() && !skips_values &&
         (!call.has("mat1") || (call.tensor().sizes() == right.sizes().slice(1) &&
                                !call.tensor().is_neg() && is_one("alpha") && is_one("beta")));
}

at::Tensor with_libtorch(OpCall& call) {
  return call.run()[0];
}

at::Tensor with_own_kernel(OpCall& call) {
  if (!is_linear_map(call)) {
    return with_libtorch(call);
  }
  const auto left = left_of(call);
  const auto right = call.tensor("mat2");
  auto result = left.new_empty({left.size(0), right.size(1)});
  const bool has_bias = call.has("mat1");
  if (has_bias) {
    result.copy_(call.tensor());
  }
  multiply_in_parallel(Matrix::of(result), Matrix::of(left), Matrix::of(right), {.adds = has_bias});
  return result;
}

at::Tensor batch_with_own_kernel(OpCall& call) {
  const auto left = call.tensor();
  const auto right = call.tensor("mat2");
  const int64_t count = left.size(0);
  if (!is_linear_map(call) || count != right.size(0)) {
    return with_libtorch(call);
  }
  auto result = left.new_empty({count, left.size(1), right.size(2)});
  const auto multiply_one = [&](int64_t index, auto kernel) {
    kernel(Matrix::of(result, index), Matrix::of(left, index), Matrix::of(right, index), {});
  };
  if (count >= at::get_num_threads()) {
    for_each_task(count, [&](int64_t index) { multiply_one(index, multiply); });
  } else {
    for (int64_t index = 0; index < count; ++index) {
      multiply_one(index, multiply_in_parallel);
    }
  }
  return result;
}

at::Tensor with_onednn(OpCall& call) {
  static const auto linear =
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  const auto right = call.tensor("mat2");
  if (!is_linear_map(call) || !right.is_non_overlapping_and_dense()) {
    return with_libtorch(call);
  }
  torch::jit::Stack stack{
      left_of(call),
      right.t(),
      call.has("mat1") ? c10::IValue(call.tensor().contiguous()) : c10::IValue(),
      "none",
      c10::List<std::optional<at::Scalar>>(),
      ""};
  linear.callBoxed(&stack);
  return stack[0].toTensor();
}

Product best_in_fp32(const CpuKernels& kernels, const at::Tensor& right) {
  if (right.dim() == 3) {
    return kernels.own_products ? batch_with_own_kernel : with_libtorch;
  }
  if (kernels.onednn_products) {
    return with_onednn;
  }
  return kernels.own_products ? with_own_kernel : with_libtorch;
}

/// For half precision, these are the same sums in fp32 and one rounding as in LibTorch's kernel.
Rule::Kernel in_fp32(Product product) {
  return [product](OpCall& call) {
    const auto dtype = call.tensor().scalar_type();
    for (const char* name : {"self", "mat1", "mat2"}) {
      if (dtype != at::kFloat && call.has(name)) {
        call.set(name, call.tensor(name).to(at::kFloat));
      }
    }
    call.finish({product(call).to(dtype)});
  };
}

}  // namespace

Rule::Kernel faster_product(const OpCall& call) {
  // Below these sizes of an operand and of each matrix in it, setting up costs more than it saves.
  constexpr int64_t kSmallestOperand = 1 << 13;
  constexpr int64_t kSmallestMatrix = 1 << 10;
  const auto dtype = call.tensor().scalar_type();
  const int64_t dims = call.schema().name() == "aten::bmm" ? 3 : 2;
  const auto suits = [&](const at::Tensor& operand) {
    return operand.is_cpu() && operand.scalar_type() == dtype && operand.dim() == dims &&
           operand.numel() >= kSmallestOperand &&
           operand.size(-2) * operand.size(-1) >= kSmallestMatrix;
  };
  const auto right = call.tensor("mat2");
  if (!suits(left_of(call)) || !suits(right) || call.has("out_dtype") ||
      call.schema().is_mutable()) {
    return nullptr;
  }
  const auto kernels = CpuKernels::choose();
  const auto product = best_in_fp32(kernels, right);
  const bool switches = (dtype == at::kFloat && product != with_libtorch) ||
                        (dtype == at::kHalf && kernels.widens_fp16) ||
                        (dtype == at::kBFloat16 && kernels.widens_bf16);
  return switches ? in_fp32(product) : nullptr;
}

}  // namespace tessera::detail
