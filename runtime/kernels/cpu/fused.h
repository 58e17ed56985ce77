#pragma once

// The CPU kernels of fused.h, on plain tensors. Half-precision values are computed in fp32.

#include <ATen/core/Tensor.h>

namespace tessera::detail {

using TensorPair = std::tuple<at::Tensor, at::Tensor>;

at::Tensor rms_norm_on_cpu(const at::Tensor& input, const at::Tensor& weight, double epsilon);
TensorPair rms_norm_backward_on_cpu(const at::Tensor& gradient, const at::Tensor& input,
                                    const at::Tensor& weight, double epsilon);
TensorPair swiglu_backward_on_cpu(const at::Tensor& gradient, const at::Tensor& gate,
                                  const at::Tensor& up);
at::Tensor rotate_on_cpu(const at::Tensor& heads, const at::Tensor& cosines,
                         const at::Tensor& sines);

}  // namespace tessera::detail
