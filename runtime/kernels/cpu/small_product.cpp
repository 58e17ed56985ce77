#include <array>

#include <tessera/runtime/kernels/cpu/lanes.h>
#include <tessera/runtime/kernels/cpu/small_product.h>

namespace tessera::detail {
namespace {

/// The operands of a small product, from some row and column on. A loop works on its own copy, or
/// the compiler would have to reload their fields after each store.
struct SmallProduct {
  Matrix result;
  Matrix left;
  Matrix right;
  float scale;
  bool adds;
};

/// Computes the first `kRows` rows of the result in registers, and moves on past them.
template <typename Set, int64_t kRows, int64_t kVectors>
TESSERA_INLINED inline void take_small_tile(SmallProduct& product) {
  using Lanes = Set::Lanes;
  auto& [result, left, right, scale, adds] = product;
  std::array<std::array<Lanes, kVectors>, kRows> sums{};
  const float* factors = left.data;
  const float* terms = right.data;
#pragma GCC unroll 2
  for (int64_t term = 0; term < left.columns; ++term) {
#pragma GCC unroll 6
    for (int64_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int64_t vector = 0; vector < kVectors; ++vector) {
        Lanes values;
        load(values, terms + vector * kLanes<Set>);
        sums[row][vector] += factors[row * left.row_stride] * values;
      }
    }
    factors += left.column_stride;
    terms += right.row_stride;
  }
#pragma GCC unroll 6
  for (int64_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int64_t vector = 0; vector < kVectors; ++vector) {
      Lanes values{};
      if (adds) {
        load(values, result.at(row) + vector * kLanes<Set>);
      }
      store(result.at(row) + vector * kLanes<Set>, values + scale * sums[row][vector]);
    }
  }
  result = result.rows_from(kRows, result.rows);
  left = left.rows_from(kRows, left.rows);
}

/// Computes `kVectors` vectors of each row, and returns how many columns that is.
template <typename Set, int64_t kVectors>
int64_t multiply_small_strip(const SmallProduct& strip) {
  Set::run([&]() TESSERA_INLINED {
    auto rest = strip;
    // Eight rows are faster as four and four than as six and two.
    while (rest.result.rows >= 6 && rest.result.rows != 8) {
      take_small_tile<Set, 6, kVectors>(rest);
    }
    while (rest.result.rows >= 4) {
      take_small_tile<Set, 4, kVectors>(rest);
    }
    while (rest.result.rows > 0) {
      take_small_tile<Set, 1, kVectors>(rest);
    }
  });
  return kVectors * kLanes<Set>;
}

template <typename Set>
void multiply_small_with(Set /*set*/, SmallProduct product) {
  constexpr int64_t kMostVectors = Set::kRegisters / 8;
  while (product.result.columns > 0) {
    const int64_t vectors = product.result.columns / kLanes<Set>;
    int64_t done = 0;
    if (vectors >= kMostVectors) {
      done = multiply_small_strip<Set, kMostVectors>(product);
    } else {
      done = vectors >= 2 ? multiply_small_strip<Set, 2>(product)
                          : multiply_small_strip<Set, 1>(product);
    }
    product.result = product.result.columns_from(done, product.result.columns);
    product.right = product.right.columns_from(done, product.right.columns);
  }
}

}  // namespace

void multiply_small(const Matrix& result, const Matrix& left, const Matrix& right,
                    const ProductOptions& options) {
  for (int64_t term = 0; term < left.columns; term += options.longest_sum) {
    const SmallProduct part{result, left.columns_from(term, options.longest_sum),
                            right.rows_from(term, options.longest_sum), options.scale,
                            options.adds || term > 0};
    vectorised([&](auto set) { multiply_small_with(set, part); });
  }
}

}  // namespace tessera::detail
