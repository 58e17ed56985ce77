#pragma once

#include <ATen/core/Tensor.h>

// The ops of dtensor/fused.h and their gradients, made of LibTorch's ops.
namespace tessera::detail {

using TensorPair = std::tuple<at::Tensor, at::Tensor>;

at::Tensor rms_norm_by_ops(const at::Tensor& input, const at::Tensor& weight, double epsilon);
/// The gradients of `input` and `weight`.
TensorPair rms_norm_backward_by_ops(const at::Tensor& gradient, const at::Tensor& input,
                                    const at::Tensor& weight, double epsilon);

at::Tensor swiglu_by_ops(const at::Tensor& gate, const at::Tensor& up);
/// The gradients of `gate` and `up`.
TensorPair swiglu_backward_by_ops(const at::Tensor& gradient, const at::Tensor& gate,
                                  const at::Tensor& up);

at::Tensor rotate_by_ops(const at::Tensor& heads, const at::Tensor& cosines,
                         const at::Tensor& sines);

}  // namespace tessera::detail
