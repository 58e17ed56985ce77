#pragma once

#include <ATen/autocast_mode.h>

#include <tessera/runtime/kernels/table.h>

// Matrix products for ops that multiply plain shards themselves.
namespace tessera::detail {

/// The dtype that a matrix product of `tensor` would run in.
inline at::ScalarType product_dtype(const at::Tensor& tensor) {
  const auto device = tensor.device().type();
  return at::autocast::is_autocast_enabled(device) && tensor.scalar_type() != at::kDouble
             ? at::autocast::get_autocast_dtype(device)
             : tensor.scalar_type();
}

/// Sets `result` to `left * right` by the kernel table, or adds that to it. It may be wider.
inline void write_product(at::Tensor result, const at::Tensor& left, const at::Tensor& right,
                          bool adds = false) {
  const ProductArguments operands{
      .left = left, .right = right, .destination = result, .adds = adds};
  auto* const kernel = kernel_table().product.find(left.device(), operands);
  if (kernel != nullptr || result.dtype() != left.dtype()) {
    const auto values = kernel != nullptr ? kernel(operands) : left.mm(right);
    if (!values.is_same(result)) {
      adds ? result.add_(values) : result.copy_(values);
    }
  } else {
    adds ? result.addmm_(left, right) : at::mm_out(result, left, right);
  }
}

}  // namespace tessera::detail
