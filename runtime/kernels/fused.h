#pragma once

#include <ATen/core/Tensor.h>

// The ops of dtensor/fused.h and their gradients, made of LibTorch's ops.
namespace tessera::detail {

using TensorPair = std::tuple<at::Tensor, at::Tensor>;
using TensorTriple = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

/// The result is in `dtype`.
at::Tensor rms_norm_by_ops(const at::Tensor& input, const at::Tensor& weight, double epsilon,
                           at::ScalarType dtype);
/// The gradients of `input` and `weight`. `gradient` may be narrower than they are.
TensorPair rms_norm_backward_by_ops(const at::Tensor& gradient, const at::Tensor& input,
                                    const at::Tensor& weight, double epsilon);

/// `residual + branch`, and its norm in `dtype`. The sum has the dtype of the residual.
TensorPair add_rms_norm_by_ops(const at::Tensor& residual, const at::Tensor& branch,
                               const at::Tensor& weight, double epsilon, at::ScalarType dtype);
/// From the gradients of the norm and of the sum, those of the residual, the weight and the branch.
/// The last is undefined if the branch has the residual's dtype, and so the same gradient.
TensorTriple add_rms_norm_backward_by_ops(const at::Tensor& gradient, const at::Tensor& of_sum,
                                          const at::Tensor& sum, const at::Tensor& weight,
                                          double epsilon, at::ScalarType branch_dtype);

at::Tensor swiglu_by_ops(const at::Tensor& gate, const at::Tensor& up);
/// The gradients of `gate` and `up`.
TensorPair swiglu_backward_by_ops(const at::Tensor& gradient, const at::Tensor& gate,
                                  const at::Tensor& up);

/// The inverse turns the other way, which gives the gradient.
at::Tensor rotate_by_ops(const at::Tensor& heads, const at::Tensor& cosines,
                         const at::Tensor& sines, bool is_inverse);

}  // namespace tessera::detail
