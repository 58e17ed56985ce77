#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <tessera/runtime/kernels/cross_entropy.h>

namespace tessera::detail {
namespace {

/// The logits in one chunk: enough to keep a GPU busy.
constexpr int64_t kLogitsAtOnce = 1 << 26;

int64_t rows_at_once(int64_t elements, const at::Tensor& logits) {
  return std::max<int64_t>(elements / std::max<int64_t>(logits.size(1), 1), 1);
}

void measure_by_ops(const at::Tensor& top, const at::Tensor& mass, const at::Tensor& logits) {
  top.clamp_min_(logits.amax(1));
  mass.copy_((logits - top.unsqueeze(1)).exp_().sum(1));
}

void exponentiate_by_ops(const at::Tensor& result, const at::Tensor& logits, const at::Tensor& top,
                         const at::Tensor& scales) {
  auto target = result;
  at::sub_out(target, logits, top).exp_().mul_(scales);
}

}  // namespace

ChunkedLogits ChunkedLogits::by_ops(int64_t elements) {
  return {elements, measure_by_ops, exponentiate_by_ops};
}

at::Tensor ChunkedLogits::statistics(const at::Tensor& logits, bool needs_sums) const {
  const auto dtype = at::toOpMathType(logits.scalar_type());
  const double lowest = dtype == at::kDouble ? std::numeric_limits<double>::lowest()
                                             : std::numeric_limits<float>::lowest();
  auto all = logits.new_zeros({3, logits.size(0)}, dtype);
  all[0].fill_(lowest);
  const int64_t step = rows_at_once(elements, logits);
  for (int64_t first = 0; first < logits.size(0) && logits.size(1) > 0; first += step) {
    const auto rows = logits.slice(0, first, first + step);
    const auto results = all.slice(1, first, first + step).unbind();
    measure(results[0], results[1], rows);
    if (needs_sums) {
      results[2].copy_(rows.sum(1, /*keepdim=*/false, dtype));
    }
  }
  return all;
}

at::Tensor ChunkedLogits::gradient(const LogitGradient& terms) const {
  const auto& logits = terms.logits;
  const auto& top = terms.top;
  auto result = terms.may_overwrite ? logits : at::empty(logits.sizes(), logits.options());
  const int64_t step = rows_at_once(elements, logits);
  for (int64_t first = 0; first < logits.size(0) && logits.size(1) > 0; first += step) {
    const auto rows = [&](const at::Tensor& tensor) {
      return tensor.slice(0, first, first + step);
    };
    const auto target = rows(result);
    const auto wide = target.dtype() == top.dtype() ? target : top.new_empty(target.sizes());
    exponentiate(wide, rows(logits), rows(top), rows(terms.scales));
    if (terms.smoothing_share > 0) {
      wide.sub_(rows(terms.upstream), terms.smoothing_share);
    }
    target.copy_(wide.scatter_add_(1, rows(terms.columns), rows(terms.at_targets)));
  }
  return result;
}

at::Tensor logit_statistics_by_ops(const at::Tensor& logits, bool needs_sums) {
  return ChunkedLogits::by_ops(kLogitsAtOnce).statistics(logits, needs_sums);
}

at::Tensor logit_gradient_by_ops(const LogitGradient& terms) {
  return ChunkedLogits::by_ops(kLogitsAtOnce).gradient(terms);
}

}  // namespace tessera::detail
