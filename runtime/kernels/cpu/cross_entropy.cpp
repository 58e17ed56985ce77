#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <tessera/runtime/kernels/cpu/choice.h>
#include <tessera/runtime/kernels/cpu/kernels.h>
#include <tessera/runtime/kernels/cpu/matrix.h>
#include <tessera/runtime/kernels/cpu/softmax.h>
#include <tessera/runtime/support/parallel.h>

namespace tessera::detail {
namespace {

void for_each_fp32_row(const at::Tensor& logits,
                       c10::function_ref<void(int64_t row, std::span<const float> values)> visit) {
  const auto wide = logits.to(at::kFloat).contiguous();
  const auto values = Matrix::of(wide);
  for_each_task(values.rows, [&](int64_t row) {
    visit(row, {values.at(row), static_cast<size_t>(values.columns)});
  });
}

void measure_rows(const at::Tensor& top, const at::Tensor& mass, const at::Tensor& logits) {
  auto tops = top.accessor<float, 1>();
  auto masses = mass.accessor<float, 1>();
  for_each_fp32_row(logits, [&](int64_t row, std::span<const float> values) {
    tops[row] = softmax_shift(values);
    masses[row] = static_cast<float>(exponentiate(values, tops[row]));
  });
}

void exponentiate_rows(const at::Tensor& result, const at::Tensor& logits, const at::Tensor& top,
                       const at::Tensor& scales) {
  const auto results = Matrix::of(result);
  const auto tops = Matrix::of(top);
  const auto factors = Matrix::of(scales);
  for_each_fp32_row(logits, [&](int64_t row, std::span<const float> values) {
    exponentiate(values, *tops.at(row), results.at(row), *factors.at(row));
  });
}

/// A chunk fits in the cores' caches, which pays off with LibTorch's ops too.
ChunkedLogits chunks_for(const at::Tensor& logits) {
  const int64_t elements = int64_t{at::get_num_threads()} << 17;
  const bool suits_own_kernels =
      logits.scalar_type() != at::kDouble && !logits.is_neg() && CpuKernels::choose().prefers_own;
  return suits_own_kernels ? ChunkedLogits{elements, measure_rows, exponentiate_rows}
                           : ChunkedLogits::by_ops(elements);
}

at::Tensor logit_statistics_on_cpu(const at::Tensor& logits, bool needs_sums) {
  return chunks_for(logits).statistics(logits, needs_sums);
}

at::Tensor logit_gradient_on_cpu(const LogitGradient& terms) {
  return chunks_for(terms.logits).gradient(terms);
}

/// A dry run takes chunks whose memory hardly counts, but larger ones, since it has to loop too.
constexpr int64_t kRehearsedLogits = 1 << 22;

at::Tensor rehearse_statistics(const at::Tensor& logits, bool needs_sums) {
  return ChunkedLogits::by_ops(kRehearsedLogits).statistics(logits, needs_sums);
}

at::Tensor rehearse_gradient(const LogitGradient& terms) {
  return ChunkedLogits::by_ops(kRehearsedLogits).gradient(terms);
}

}  // namespace

void add_cpu_cross_entropy(KernelTable& table) {
  table.logit_statistics.add(at::kCPU,
                             {.run = logit_statistics_on_cpu, .rehearse = rehearse_statistics});
  table.logit_gradient.add(at::kCPU, {.run = logit_gradient_on_cpu, .rehearse = rehearse_gradient});
}

}  // namespace tessera::detail
