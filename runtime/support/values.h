#pragma once

#include <string_view>

#include <ATen/OpMathType.h>
#include <ATen/core/Tensor.h>

// What a tensor's values are, apart from how LibTorch holds them.
namespace tessera::detail {

/// A tensor whose memory holds its values. LibTorch may put off a conjugation or a negation, and
/// gives some gradients of zeros no memory at all.
inline at::Tensor materialized(const at::Tensor& tensor) {
  return tensor._is_zerotensor() ? tensor.clone() : tensor.resolve_conj().resolve_neg();
}

/// The same on the host, in row-major order.
inline at::Tensor dense_on_host(const at::Tensor& tensor) {
  return materialized(tensor).cpu().contiguous();
}

/// The memory of such a tensor.
inline std::string_view bytes_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

/// Whether the tensor's elements are where `strides` would put them.
inline bool lies_as(const at::Tensor& tensor, at::IntArrayRef strides) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) != strides[dim] && tensor.size(dim) > 1) {
      return tensor.numel() == 0;
    }
  }
  return true;
}

/// LibTorch's kernels compute in fp32 for such a dtype, and round once.
inline bool is_half_precision(at::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16;
}

/// An fp32 copy of a tensor in half precision. Any other is returned itself.
inline at::Tensor widened(const at::Tensor& tensor) {
  return tensor.to(at::toOpMathType(tensor.scalar_type()));
}

}  // namespace tessera::detail
