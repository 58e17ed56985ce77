// Measures how fast two cores together read memory, which is what bounds generation.

#include <algorithm>
#include <chrono>
#include <thread>

#include <fmt/format.h>

#include <tessera/runtime/kernels/cpu/lanes.h>
#include <tessera/runtime/support/block_pool.h>

namespace tessera::detail {
namespace {

constexpr int kRepeats = 5;
/// For each core, and far more than any cache holds.
constexpr int64_t kFloats = int64_t{1} << 27;

/// Reads `kStreams` parts side by side, since a processor may prefetch better from several.
template <int64_t kStreams>
void read_all(const float* data) {
  vectorised([=]<typename Set>(Set /*set*/) TESSERA_INLINED {
    typename Set::Lanes total{};
    for (int64_t first = 0; first < kFloats / kStreams; first += kLanes<Set>) {
      typename Set::Lanes sum{};
      for (int64_t stream = 0; stream < kStreams; ++stream) {
        typename Set::Lanes values;
        load(values, data + stream * (kFloats / kStreams) + first);
        sum += values;
      }
      total += sum;
    }
    // Volatile, or the compiler could drop the reads.
    [[maybe_unused]] volatile float opaque = 0;
    for (int64_t lane = 0; lane < kLanes<Set>; ++lane) {
      opaque = total[lane];
    }
  });
}

double gigabytes_a_second() {
  BlockPool pool;
  constexpr size_t kBytes = 2 * kFloats * sizeof(float);
  auto* data = static_cast<float*>(pool.take(kBytes));
  std::fill_n(data, 2 * kFloats, 1.0F);
  double best = 0;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    for (const auto read : {read_all<1>, read_all<4>, read_all<8>}) {
      const auto start = std::chrono::steady_clock::now();
      std::thread other(read, data + kFloats);
      read(data);
      other.join();
      const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
      best = std::max(best, kBytes / spent.count() / 1e9);
    }
  }
  return best;
}

}  // namespace
}  // namespace tessera::detail

int main() {
  fmt::print("{{\"gb_per_s\": {}}}\n", tessera::detail::gigabytes_a_second());
}
