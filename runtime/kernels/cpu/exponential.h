#pragma once

#include <cmath>
#include <numbers>

#include <tessera/runtime/kernels/cpu/lanes.h>

namespace tessera::detail {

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

}  // namespace tessera::detail
