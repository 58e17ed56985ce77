#include <ATen/ATen.h>

#include <tessera/runtime/kernels/squares.h>

namespace tessera::detail {

at::Tensor sum_of_squares_by_ops(const Tensors& tensors) {
  // One long sum in fp32 would lose digits, so rows are summed in double.
  Tensors rows{at::zeros({1})};
  for (const auto& values : tensors) {
    const auto dtype = values.element_size() < 4 ? std::optional(at::kFloat) : std::nullopt;
    rows.push_back(at::linalg_vector_norm(at::atleast_1d(values), 2, -1, false, dtype).flatten());
  }
  return at::cat(rows).to(at::kDouble).square().sum();
}

}  // namespace tessera::detail
