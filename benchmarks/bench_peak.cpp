// Measures a core's peak in fp32, with multiply-adds that never leave the registers.

#include <algorithm>
#include <array>
#include <chrono>

#include <fmt/format.h>

#include <tessera/runtime/kernels/cpu/lanes.h>

namespace tessera::detail {
namespace {

constexpr int kRepeats = 40;
constexpr int64_t kSteps = 10'000'000;
/// Enough independent sums to hide each one's latency, and few enough for AVX2's registers.
constexpr int64_t kSums = 12;

/// Returns how many operations it did.
template <typename Set>
TESSERA_INLINED inline int64_t multiply_and_add() {
  // Volatile, or the compiler could merge the sums or drop them.
  volatile float opaque = 0.5F;
  std::array<typename Set::Lanes, kSums> sums{};
  for (auto& sum : sums) {
    sum += opaque;
  }
  const float factor = opaque;
  for (int64_t step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
    for (auto& sum : sums) {
      sum = sum * factor + factor;
    }
  }
  for (const auto& sum : sums) {
    for (int64_t lane = 0; lane < kLanes<Set>; ++lane) {
      opaque = sum[lane];
    }
  }
  return 2 * kSteps * kSums * kLanes<Set>;
}

double teraflops() {
  const auto start = std::chrono::steady_clock::now();
  const auto operations =
      vectorised([]<typename Set>(Set /*set*/) TESSERA_INLINED { return multiply_and_add<Set>(); });
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
  return static_cast<double>(operations) / spent.count() / 1e12;
}

}  // namespace
}  // namespace tessera::detail

int main() {
  double best = 0;
  for (int repeat = 0; repeat < tessera::detail::kRepeats; ++repeat) {
    best = std::max(best, tessera::detail::teraflops());
  }
  fmt::print("{{\"tflops\": {}}}\n", best);
}
