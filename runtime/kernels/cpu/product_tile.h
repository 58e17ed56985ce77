#pragma once

// The innermost part of the matrix product: one tile of the result, summed in registers.

#include <array>
#include <utility>

#include <tessera/runtime/kernels/cpu/lookahead.h>

namespace tessera::detail {

inline constexpr int64_t kTileRows = 6;
/// The most terms that are summed before they join the result. One longer sum would lose digits.
inline constexpr int64_t kMostDepth = 384;
/// Between two steps, a tile prefetches a little.
inline constexpr int64_t kTermsPerStep = 32;

template <typename Set>
struct Tiling {
  static constexpr int64_t kPanelColumns = 4 * kLanes<Set>;
  /// A tile is as wide as the registers allow. A panel is packed in strips of that width.
  static constexpr int64_t kTileColumns = Set::kRegisters / 8 * kLanes<Set>;
  /// With AVX-512, a panel is only as deep as fits in the core's first cache. That makes packing it
  /// cheap, and leaves the way to the second cache free for prefetching.
  static constexpr bool kHasShallowPanels = Set::kRegisters == 32;
  static constexpr int64_t kPanelDepth = kHasShallowPanels ? 128 : kMostDepth;
  /// Between the packed rows of `left`. Long ones are an odd number of cache lines apart, so that
  /// they do not evict each other.
  static constexpr int64_t kRowStride = kPanelDepth + (kHasShallowPanels ? 0 : kFloatsPerLine);
};

template <typename Set>
struct ProductTile {
  using Sizes = Tiling<Set>;

  /// Sums `depth` more terms for `kRows` rows, from `column` on.
  template <int64_t kRows, int64_t kVectors>
  TESSERA_INLINED void multiply(int64_t column) {
    Sums<kRows, kVectors> sums{};
    float* const kept = carried + column;
    if (Sizes::kHasShallowPanels && !starts_sums) {
      for_each_sum(sums, [&](auto& sum, int64_t row, int64_t place) TESSERA_INLINED {
        load(sum, kept + row * Sizes::kPanelColumns + place);
      });
    }
    add_all_terms(sums, column);
    if (Sizes::kHasShallowPanels && !ends_sums) {
      for_each_sum(sums, [&](auto& sum, int64_t row, int64_t place) TESSERA_INLINED {
        store(kept + row * Sizes::kPanelColumns + place, sum);
      });
      return;
    }
    float* const target = result + column;
    const int64_t stride = result_stride;
    if (adds) {
      for_each_sum(sums, [&](auto& sum, int64_t row, int64_t place) TESSERA_INLINED {
        typename Set::Lanes earlier;
        load(earlier, target + row * stride + place);
        sum += earlier;
      });
    }
    for_each_sum(sums, [&](auto& sum, int64_t row, int64_t place)
                           TESSERA_INLINED { store(target + row * stride + place, sum); });
  }

  float* result;
  int64_t result_stride;
  /// The tile's packed rows of `left`, which the next tile's follow, and the packed panel.
  const float* rows;
  const float* panel;
  int64_t depth;
  /// Where unfinished sums wait for the next panel, which goes on adding to them in order. So the
  /// depth of panels does not change a result's bits.
  float* carried;
  bool starts_sums;
  bool ends_sums;
  bool adds;
  Lookahead<Sizes::kPanelColumns> next_panel;
  Lookahead<Sizes::kPanelColumns> next_rows;

 private:
  template <size_t kRows, size_t kVectors>
  using Sums = std::array<std::array<typename Set::Lanes, kVectors>, kRows>;

  template <size_t kRows, size_t kVectors, typename Visit>
  TESSERA_INLINED static void for_each_sum(Sums<kRows, kVectors>& sums, const Visit& visit) {
#pragma GCC unroll 6
    for (int64_t row = 0; row < int64_t{kRows}; ++row) {
#pragma GCC unroll 4
      for (int64_t vector = 0; vector < int64_t{kVectors}; ++vector) {
        visit(sums[row][vector], row, vector * kLanes<Set>);
      }
    }
  }

  /// Asks for `kFloats` values in the first cache.
  template <int64_t kFloats, int kWillWrite = 0>
  TESSERA_INLINED static void prefetch(const float* data) {
#pragma GCC unroll 6
    for (int64_t line = 0; line < kFloats; line += kFloatsPerLine) {
      __builtin_prefetch(data + line, kWillWrite);
    }
  }

  template <size_t kRows, size_t kVectors>
  TESSERA_INLINED void add_all_terms(Sums<kRows, kVectors>& sums, int64_t column) {
    constexpr int64_t kUnrolled = 8;
    constexpr int64_t kCarriedPerStep =
        kTileRows * Sizes::kPanelColumns * kTermsPerStep / Sizes::kPanelDepth;
    const float* left = rows;
    const float* right = panel + column * Sizes::kPanelDepth;
    const auto add_term = [&]() TESSERA_INLINED {
      for_each_sum(sums, [&](auto& sum, int64_t row, int64_t place) TESSERA_INLINED {
        typename Set::Lanes values;
        load(values, right + place);
        sum += left[row * Sizes::kRowStride] * values;
      });
      left += 1;
      right += Sizes::kTileColumns;
    };
    const float* next_left = rows + kTileRows * Sizes::kRowStride;
    const float* next_carried = carried + kTileRows * Sizes::kPanelColumns;
    const float* target = result + column;
    int64_t unfetched_rows = ends_sums ? kRows : 0;
#pragma GCC unroll 1
    for (int64_t steps = depth / kTermsPerStep; steps > 0; --steps) {
      if (unfetched_rows > 0) {
        prefetch<kVectors * kLanes<Set>, 1>(target);
        prefetch<kVectors * kLanes<Set>, 1>(target + result_stride);
        target += 2 * result_stride;
        unfetched_rows -= 2;
      }
      next_panel.step();
      if constexpr (Sizes::kHasShallowPanels) {
        next_rows.step();
        prefetch<kCarriedPerStep>(std::exchange(next_carried, next_carried + kCarriedPerStep));
      }
      // This stays a loop of its own. Unrolled among the branches above, its sums leave the
      // registers.
#pragma GCC unroll 1
      for (int64_t term = 0; term < kTermsPerStep; term += kUnrolled) {
        if constexpr (Sizes::kHasShallowPanels) {
          prefetch<kTileRows * kUnrolled>(next_left);
          next_left += kTileRows * kUnrolled;
        }
#pragma GCC unroll 8
        for (int64_t offset = 0; offset < kUnrolled; ++offset) {
          add_term();
        }
      }
    }
#pragma GCC unroll 1
    for (int64_t terms = depth % kTermsPerStep; terms > 0; --terms) {
      add_term();
    }
  }
};

}  // namespace tessera::detail
