#include <array>

#include <ATen/Parallel.h>

#include <tessera/runtime/kernels/cpu/lanes.h>
#include <tessera/runtime/kernels/cpu/row_product.h>
#include <tessera/runtime/support/parallel.h>

// Each weight is used once, so all that counts is how fast they are read. A core reads fastest
// from several long runs of memory at once.
namespace tessera::detail {
namespace {

constexpr int64_t kStreams = 8;
constexpr int64_t kFloatsAhead = 256;

template <typename Set>
TESSERA_INLINED inline void multiply_row_with(float* result, const float* row, Matrix right) {
  using Lanes = Set::Lanes;
  const int64_t run = round_up(right.columns, kStreams) / kStreams;
  for (int64_t place = 0; place < run; ++place) {
    // A stream that has passed the end repeats the last column.
    const auto column_of = [&](int64_t stream) {
      return std::min(stream * run + place, right.columns - 1);
    };
    std::array<const float*, kStreams> columns{};
    for (int64_t stream = 0; stream < kStreams; ++stream) {
      columns[stream] = right.at(0, column_of(stream));
    }
    std::array<Lanes, kStreams> sums{};
    int64_t term = 0;
    for (; term + kLanes<Set> <= right.rows; term += kLanes<Set>) {
      Lanes factors;
      load(factors, row + term);
#pragma GCC unroll 8
      for (int64_t stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(columns[stream] + term + kFloatsAhead, /*rw=*/0, /*locality=*/2);
        Lanes weights;
        load(weights, columns[stream] + term);
        sums[stream] += factors * weights;
      }
    }
#pragma GCC unroll 8
    for (int64_t stream = 0; stream < kStreams; ++stream) {
      float total = 0;
      for (int64_t lane = 0; lane < kLanes<Set>; ++lane) {
        total += sums[stream][lane];
      }
      for (int64_t rest = term; rest < right.rows; ++rest) {
        total += row[rest] * columns[stream][rest];
      }
      result[column_of(stream)] = total;
    }
  }
}

}  // namespace

void multiply_row(float* result, const float* row, const Matrix& right) {
  constexpr int64_t kFewestWeightsPerThread = 1 << 14;
  const int64_t threads = std::clamp<int64_t>(right.rows * right.columns / kFewestWeightsPerThread,
                                              1, at::get_num_threads());
  const int64_t share = round_up(right.columns, threads) / threads;
  for_each_task(round_up(right.columns, share) / share, [&](int64_t task) {
    vectorised([&]<typename Set>(Set /*set*/) TESSERA_INLINED {
      multiply_row_with<Set>(result + task * share, row, right.columns_from(task * share, share));
    });
  });
}

}  // namespace tessera::detail
