#include <ATen/ATen.h>

#include <tessera/runtime/kernels/fused.h>
#include <tessera/runtime/support/values.h>

namespace tessera::detail {

at::Tensor rms_norm_by_ops(const at::Tensor& input, const at::Tensor& weight, double epsilon,
                           at::ScalarType dtype) {
  return at::rms_norm(input.to(weight.scalar_type()), weight.sizes(), weight, epsilon).to(dtype);
}

TensorPair rms_norm_backward_by_ops(const at::Tensor& gradient, const at::Tensor& input,
                                    const at::Tensor& weight, double epsilon) {
  const auto scale = (widened(input).square().mean(-1, /*keepdim=*/true) + epsilon).rsqrt();
  const auto normalized = input * scale;
  const auto weighted = widened(gradient) * weight;
  const auto along = (weighted * normalized).mean(-1, /*keepdim=*/true);
  return {(scale * (weighted - normalized * along)).to(input.scalar_type()),
          (gradient * normalized).sum_to_size(weight.sizes()).to(weight.scalar_type())};
}

TensorPair add_rms_norm_by_ops(const at::Tensor& residual, const at::Tensor& branch,
                               const at::Tensor& weight, double epsilon, at::ScalarType dtype) {
  const auto sum = residual + branch;
  return {sum, rms_norm_by_ops(sum, weight, epsilon, dtype)};
}

TensorTriple add_rms_norm_backward_by_ops(const at::Tensor& gradient, const at::Tensor& of_sum,
                                          const at::Tensor& sum, const at::Tensor& weight,
                                          double epsilon, at::ScalarType branch_dtype) {
  const auto [through_norm, of_weight] = rms_norm_backward_by_ops(gradient, sum, weight, epsilon);
  const auto total = through_norm + of_sum;
  return {total, of_weight,
          branch_dtype != total.scalar_type() ? total.to(branch_dtype) : at::Tensor()};
}

at::Tensor swiglu_by_ops(const at::Tensor& gate, const at::Tensor& up) {
  return at::silu(gate).mul_(up);
}

TensorPair swiglu_backward_by_ops(const at::Tensor& gradient, const at::Tensor& gate,
                                  const at::Tensor& up) {
  const auto sigmoid = widened(gate).sigmoid();
  const auto common = gradient * sigmoid;
  return {(common * up * (1 + gate * (1 - sigmoid))).to(gate.scalar_type()),
          (common * gate).to(up.scalar_type())};
}

at::Tensor rotate_by_ops(const at::Tensor& heads, const at::Tensor& cosines,
                         const at::Tensor& sines, bool is_inverse) {
  const int64_t pairs = cosines.size(-1);
  const auto parts = heads.split_with_sizes({pairs, pairs, heads.size(-1) - 2 * pairs}, -1);
  const auto cosine = cosines.unsqueeze(-2);
  const auto sine = (is_inverse ? -sines : sines).unsqueeze(-2);
  return at::cat(
             {parts[0] * cosine - parts[1] * sine, parts[1] * cosine + parts[0] * sine, parts[2]},
             -1)
      .to(heads.scalar_type());
}

}  // namespace tessera::detail
