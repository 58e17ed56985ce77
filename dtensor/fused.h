#pragma once

// Steps of a transformer block, each in one kernel that saves no intermediate for backward. They
// take plain and distributed tensors, and can be differentiated any number of times.

#include <ATen/core/Tensor.h>

namespace tessera::fused {

/// `at::rms_norm` over the last dim.
at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double epsilon);

/// The same in the weight's dtype, rounded to `dtype`. Its gradient then comes back in that dtype
/// too.
at::Tensor rms_norm_as(const at::Tensor& input, const at::Tensor& weight, double epsilon,
                       at::ScalarType dtype);

/// `residual + branch`, and `rms_norm_as` of that sum. A GPU makes both in one kernel.
std::pair<at::Tensor, at::Tensor> add_rms_norm(const at::Tensor& residual, const at::Tensor& branch,
                                               const at::Tensor& weight, double epsilon,
                                               at::ScalarType dtype);

/// `silu(gate) * up`.
at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);

/// Turns channels i and i + pairs of `heads` [batch, length, heads, size] by the angles whose
/// `cosines` and `sines` are [length, pairs] or [batch, length, pairs]. Further channels pass
/// unchanged. The angles get no gradient.
at::Tensor rotate(const at::Tensor& heads, const at::Tensor& cosines, const at::Tensor& sines);

}  // namespace tessera::fused
