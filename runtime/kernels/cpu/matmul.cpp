#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <tessera/runtime/kernels/cpu/choice.h>
#include <tessera/runtime/kernels/cpu/kernels.h>
#include <tessera/runtime/kernels/cpu/product.h>
#include <tessera/runtime/kernels/cpu/row_product.h>
#include <tessera/runtime/support/parallel.h>

namespace tessera::detail {
namespace {

/// Whether our kernels can take these shards: a product that is not empty, with at most an unscaled
/// bias vector added.
bool is_linear_map(const ProductArguments& product) {
  const auto& [left, right, addend, beta, alpha, destination, adds] = product;
  return left.numel() > 0 && right.numel() > 0 && left.size(-1) == right.size(-2) &&
         !left.is_neg() && !right.is_neg() &&
         (!addend.defined() || (addend.sizes() == right.sizes().slice(1) && !addend.is_neg() &&
                                alpha.equal(1) && beta.equal(1)));
}

at::Tensor with_libtorch(const ProductArguments& product) {
  const auto& [left, right, addend, beta, alpha, destination, adds] = product;
  if (addend.defined()) {
    return at::addmm(addend, left, right, beta, alpha);
  }
  return left.dim() == 3 ? at::bmm(left, right) : at::mm(left, right);
}

at::Tensor batch_with_own_kernel(const at::Tensor& left, const at::Tensor& right) {
  const int64_t count = left.size(0);
  auto result = left.new_empty({count, left.size(1), right.size(2)});
  const auto multiply_one = [&](int64_t index, auto kernel) {
    kernel(Matrix::of(result, index), Matrix::of(left, index), Matrix::of(right, index), false);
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

at::Tensor with_own_kernel(const ProductArguments& product) {
  const auto& left = product.left;
  const auto& right = product.right;
  if (!is_linear_map(product)) {
    return with_libtorch(product);
  }
  if (left.dim() == 3) {
    return left.size(0) == right.size(0) ? batch_with_own_kernel(left, right)
                                         : with_libtorch(product);
  }
  if (const auto& given = product.destination;
      given.defined() && given.scalar_type() == at::kFloat && given.stride(1) == 1) {
    multiply_in_parallel(Matrix::of(given), Matrix::of(left), Matrix::of(right), product.adds);
    return given;
  }
  auto result = left.new_empty({left.size(0), right.size(1)});
  const bool has_bias = product.addend.defined();
  if (has_bias) {
    result.copy_(product.addend);
  }
  multiply_in_parallel(Matrix::of(result), Matrix::of(left), Matrix::of(right), has_bias);
  return result;
}

at::Tensor with_row_kernel(const ProductArguments& product) {
  const auto& right = product.right;
  if (!is_linear_map(product) || product.left.size(0) != 1 || right.stride(0) != 1) {
    return with_libtorch(product);
  }
  const auto row = product.left.contiguous();
  auto result = row.new_empty({1, right.size(1)});
  multiply_row(result.data_ptr<float>(), row.const_data_ptr<float>(), Matrix::of(right));
  return product.addend.defined() ? result.add_(product.addend) : result;
}

at::Tensor with_onednn(const ProductArguments& product) {
  static const auto linear =
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  if (!is_linear_map(product) || !product.right.is_non_overlapping_and_dense()) {
    return with_libtorch(product);
  }
  torch::jit::Stack stack{
      product.left,
      product.right.t(),
      product.addend.defined() ? c10::IValue(product.addend.contiguous()) : c10::IValue(),
      "none",
      c10::List<std::optional<at::Scalar>>(),
      ""};
  linear.callBoxed(&stack);
  return stack[0].toTensor();
}

/// Runs `kKernel` on fp32 copies of half-precision operands. LibTorch's kernel also sums in fp32
/// and rounds once.
template <auto kKernel>
at::Tensor in_fp32(const ProductArguments& product) {
  auto wide = product;
  wide.destination.reset();
  for (auto* operand : {&wide.left, &wide.right, &wide.addend}) {
    *operand = operand->defined() ? operand->to(at::kFloat) : *operand;
  }
  return kKernel(wide).to(product.left.scalar_type());
}

/// Below these sizes of an operand and of each matrix in it, setting up costs more than it saves.
bool is_large_product(const ProductArguments& product) {
  constexpr int64_t kSmallestOperand = 1 << 13;
  constexpr int64_t kSmallestMatrix = 1 << 10;
  const auto is_large = [](const at::Tensor& operand) {
    return operand.numel() >= kSmallestOperand &&
           operand.size(-2) * operand.size(-1) >= kSmallestMatrix;
  };
  return is_large(product.left) && is_large(product.right);
}

bool is_large_in_fp32(const ProductArguments& product) {
  return product.left.scalar_type() == at::kFloat && is_large_product(product);
}

bool prefers_own_product(const ProductArguments& product) {
  const auto kernels = CpuKernels::choose();
  return kernels.prefers_own && std::min({product.left.size(-2), product.left.size(-1),
                                          product.right.size(-1)}) >= kernels.smallest_own_side;
}

bool suits_own_product(const ProductArguments& product) {
  return is_large_in_fp32(product) && prefers_own_product(product);
}

/// A Linear's product for one token.
bool suits_row_kernel(const ProductArguments& product) {
  constexpr int64_t kFewestWeights = 1 << 15;
  const auto& left = product.left;
  return left.scalar_type() == at::kFloat && left.dim() == 2 && left.size(0) == 1 &&
         product.right.numel() >= kFewestWeights && product.right.stride(0) == 1 &&
         CpuKernels::choose().prefers_own;
}

bool suits_onednn(const ProductArguments& product) {
  return is_large_in_fp32(product) && product.left.dim() == 2 &&
         CpuKernels::choose().onednn_products;
}

bool suits_widening(const ProductArguments& product) {
  const auto dtype = product.left.scalar_type();
  return is_large_product(product) &&
         ((dtype == at::kHalf && CpuKernels::choose().widens_fp16) ||
          (dtype == at::kBFloat16 && CpuKernels::choose().widens_bf16));
}

bool suits_own_widened_product(const ProductArguments& product) {
  return suits_widening(product) && prefers_own_product(product);
}

}  // namespace

void add_cpu_products(KernelTable& table) {
  table.product.add(at::kCPU, {with_own_kernel, suits_own_product});
  table.product.add(at::kCPU, {with_row_kernel, suits_row_kernel});
  table.product.add(at::kCPU, {with_onednn, suits_onednn});
  // A dry run widens too, so that it counts the memory of the fp32 copies.
  constexpr auto kWidenedLibTorch = in_fp32<with_libtorch>;
  table.product.add(at::kCPU, {kWidenedLibTorch, suits_widening, kWidenedLibTorch});
  table.product.add(at::kCPU,
                    {in_fp32<with_own_kernel>, suits_own_widened_product, kWidenedLibTorch});
}

}  // namespace tessera::detail
