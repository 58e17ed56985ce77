#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include <tessera/runtime/kernels/cpu/lanes.h>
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

/// exp(x) = 2^n exp(r), where n is a whole number and r is small enough for a short series.
template <typename Set>
TESSERA_INLINED inline void exp_in_place(typename Set::Lanes& values) {
  using Lanes = Set::Lanes;
  // Adding this rounds to a whole n, and leaves the biased exponent n + 127 in the sum's low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  // ln 2 is split in two. The high part has so few bits that n times it is exact.
  constexpr float kLn2High = 0x1.62e4p-1F;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const Lanes rounded = values * std::numbers::log2e_v<float> + kRounder;
  const Lanes whole = rounded - kRounder;
  const Lanes rest = values - whole * kLn2High - whole * kLn2Low;
  Lanes series = rest * (1.0F / 5040) + 1.0F / 720;
  series = series * rest + 1.0F / 120;
  series = series * rest + 1.0F / 24;
  series = series * rest + 1.0F / 6;
  series = series * rest + 0.5F;
  series = series * rest + 1;
  series = series * rest + 1;
  const Lanes result = series * Lanes(typename Set::Words(rounded) << 23U);
  const Lanes bounded = whole > 127 ? Lanes{} + INFINITY : result;
  values = whole < -125 ? Lanes{} : bounded;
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

void softmax_backward(std::span<float> gradient, const float* weights, float mean) {
  vectorised([=]<typename Set>(Set /*set*/) TESSERA_INLINED {
    using Lanes = Set::Lanes;
    for_each_vector<Set>(gradient,
                         [&](const Lanes& values, int64_t first, int64_t count) TESSERA_INLINED {
                           Lanes factors{};
                           load(factors, weights + first, count);
                           store(&gradient[first], factors * (values - mean), count);
                         });
  });
}

}  // namespace tessera::detail
