#include <numeric>

#include <ATen/ATen.h>

#include <tessera/runtime/kernels/cpu/kernels.h>
#include <tessera/runtime/kernels/cpu/lanes.h>
#include <tessera/runtime/support/parallel.h>

namespace tessera::detail {
namespace {

/// Summed in fp32, so it must be short enough to keep its digits.
constexpr int64_t kSquaresPerTask = 1 << 15;

double sum_some_squares(std::span<const float> values) {
  return vectorised([=]<typename Set>(Set /*set*/) TESSERA_INLINED {
    // A core reads memory fastest from several places at once.
    constexpr int64_t kRuns = 8;
    const int64_t run = std::ssize(values) / (kRuns * kLanes<Set>)*kLanes<Set>;
    std::array<typename Set::Lanes, kRuns> sums{};
    for (int64_t first = 0; first < run; first += kLanes<Set>) {
#pragma GCC unroll 8
      for (int64_t index = 0; index < kRuns; ++index) {
        typename Set::Lanes lanes;
        load(lanes, &values[index * run + first]);
        sums[index] += lanes * lanes;
      }
    }
    double total = 0;
    for (const auto& sum : sums) {
      for (int64_t lane = 0; lane < kLanes<Set>; ++lane) {
        total += sum[lane];
      }
    }
    for (const float value : values.subspan(kRuns * run)) {
      total += value * value;
    }
    return total;
  });
}

at::Tensor sum_of_squares_on_cpu(const Tensors& tensors) {
  std::vector<std::span<const float>> parts;
  for (const auto& tensor : tensors) {
    for (int64_t first = 0; first < tensor.numel(); first += kSquaresPerTask) {
      parts.emplace_back(tensor.const_data_ptr<float>() + first,
                         std::min(kSquaresPerTask, tensor.numel() - first));
    }
  }
  std::vector<double> sums(parts.size());
  for_each_task(std::ssize(parts),
                [&](int64_t task) { sums[task] = sum_some_squares(parts[task]); });
  return at::scalar_tensor(std::accumulate(sums.begin(), sums.end(), 0.0), at::kDouble);
}

bool are_dense_floats(const Tensors& tensors) {
  return std::ranges::all_of(tensors, [](const at::Tensor& tensor) {
    return tensor.scalar_type() == at::kFloat && tensor.layout() == at::kStrided &&
           tensor.is_non_overlapping_and_dense() && !tensor._is_zerotensor();
  });
}

}  // namespace

void add_cpu_squares(KernelTable& table) {
  table.sum_of_squares.add(at::kCPU, {sum_of_squares_on_cpu, are_dense_floats});
}

}  // namespace tessera::detail
