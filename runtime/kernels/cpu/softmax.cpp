#include <algorithm>
#include <cmath>
#include <limits>

#include <tessera/runtime/kernels/cpu/exponential.h>
#include <tessera/runtime/kernels/cpu/softmax.h>

namespace tessera::detail {
namespace {

/// Visits the row in vectors, with the place and the number of their values. -inf fills the last.
template <typename Set, typename Visit>
TESSERA_INLINED inline void for_each_vector(std::span<const float> row, const Visit& visit) {
  using Lanes = Set::Lanes;
  int64_t first = 0;
  for (; first + kLanes<Set> <= std::ssize(row); first += kLanes<Set>) {
    Lanes values;
    load(values, &row[first]);
    visit(values, first, kLanes<Set>);
  }
  if (const int64_t rest = std::ssize(row) - first; rest > 0) {
    Lanes values = Lanes{} - INFINITY;
    load(values, &row[first], rest);
    visit(values, first, rest);
  }
}

}  // namespace

float softmax_shift(std::span<const float> row) {
  return vectorised([=]<typename Set>(Set /*set*/) TESSERA_INLINED {
    using Lanes = Set::Lanes;
    Lanes tops = Lanes{} + std::numeric_limits<float>::lowest();
    for_each_vector<Set>(row, [&](const Lanes& values, int64_t /*first*/, int64_t /*count*/)
                                  TESSERA_INLINED { tops = values > tops ? values : tops; });
    float top = tops[0];
    for (int64_t lane = 1; lane < kLanes<Set>; ++lane) {
      top = tops[lane] > top ? tops[lane] : top;
    }
    return top;
  });
}

double exponentiate(std::span<const float> row, float shift, float* result, float scale) {
  // One long sum in fp32 would lose digits.
  constexpr size_t kLongestSum = 1024;
  return vectorised([=]<typename Set>(Set /*set*/) TESSERA_INLINED {
    using Lanes = Set::Lanes;
    double total = 0;
    for (size_t start = 0; start < row.size(); start += kLongestSum) {
      Lanes sums{};
      for_each_vector<Set>(row.subspan(start, std::min(kLongestSum, row.size() - start)),
                           [&](Lanes& values, int64_t first, int64_t count) TESSERA_INLINED {
                             values -= shift;
                             exp_in_place<Set>(values);
                             sums += values;
                             if (result != nullptr) {
                               store(result + start + first, values * scale, count);
                             }
                           });
      for (int64_t lane = 0; lane < kLanes<Set>; ++lane) {
        total += sums[lane];
      }
    }
    return total;
  });
}

}  // namespace tessera::detail
