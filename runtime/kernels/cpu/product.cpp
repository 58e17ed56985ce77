#include <ATen/Parallel.h>

#include <tessera/runtime/kernels/cpu/lanes.h>
#include <tessera/runtime/kernels/cpu/packing.h>
#include <tessera/runtime/kernels/cpu/product.h>
#include <tessera/runtime/support/parallel.h>

// A blocked matrix product. A tile of the result stays in registers while it sums over a block of
// `left` and a panel of `right`. Both are first packed into the order in which they are read. The
// next panel is prefetched while this one is multiplied, which hides the cost of reading a weight
// even when there are few tokens.
namespace tessera::detail {
namespace {

constexpr int64_t kTileRows = 6;
constexpr int64_t kFloatsPerLine = 16;
template <typename Set>
constexpr int64_t kPanelColumns = 4 * kLanes<Set>;
/// A tile is as wide as the registers allow. A panel is packed in strips of that width.
template <typename Set>
constexpr int64_t kTileColumns = Set::kRegisters / 8 * kLanes<Set>;
constexpr int64_t kMostDepth = 384;
/// A whole number of tiles and of squares to transpose.
constexpr int64_t kRowUnit = 48;
constexpr int64_t kMostBlockRows = 11 * kRowUnit;
/// An odd number of cache lines, so that rows do not evict each other.
constexpr int64_t kBlockStride = kMostDepth + kFloatsPerLine;

struct PackedOperands {
  alignas(kFloatsPerLine * sizeof(float)) std::array<float, kMostBlockRows * kBlockStride> block;
  alignas(kFloatsPerLine *
          sizeof(float)) std::array<float, kMostDepth * kPanelColumns<Portable>> panel;
};

/// The part size that divides `count` evenly into the fewest parts of at most `most`, rounded up to
/// a multiple of `unit`.
int64_t even_part(int64_t count, int64_t most, int64_t unit) {
  const int64_t parts = round_up(count, most) / most;
  return round_up(round_up(count, parts) / parts, unit);
}

/// The options for the part of a sum that starts at `term`. All but the first add to the result.
ProductOptions from_term(ProductOptions options, int64_t term) {
  options.adds |= term > 0;
  return options;
}

/// Prefetches a matrix, a few cache lines at a time.
class Lookahead {
 public:
  explicit Lookahead(const Matrix& matrix) : left_(matrix.row_stride == 1 ? matrix.t() : matrix) {}

  template <int64_t kLines>
  TESSERA_INLINED void step() {
    if (left_.rows > 0) {
      for (int64_t line = 0; line < kLines; ++line) {
        __builtin_prefetch(left_.data + column_, /*rw=*/0, /*locality=*/2);
        column_ += kFloatsPerLine;
      }
      if (column_ >= left_.columns) {
        column_ = 0;
        left_.data += left_.row_stride;
        --left_.rows;
      }
    }
  }

 private:
  Matrix left_;
  int64_t column_ = 0;
};

template <typename Set, int64_t kRows, int64_t kVectors>
using Sums = std::array<std::array<typename Set::Lanes, kVectors>, kRows>;

template <typename Set, int64_t kRows, int64_t kVectors>
TESSERA_INLINED inline void add_terms(Sums<Set, kRows, kVectors>& sums, const float* left,
                                      const float* right) {
#pragma GCC unroll 6
  for (int64_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int64_t vector = 0; vector < kVectors; ++vector) {
      typename Set::Lanes values;
      load(values, right + vector * kLanes<Set>);
      sums[row][vector] += left[row * kBlockStride] * values;
    }
  }
}

template <typename Set, int64_t kRows, int64_t kVectors>
TESSERA_INLINED inline void multiply_tile(const Matrix& result, const float* block,
                                          const float* panel, int64_t depth,
                                          const ProductOptions& options, Lookahead& next) {
  constexpr int64_t kTermsPerStep = 8;
  for (int64_t row = 0; row < kRows; ++row) {
    for (int64_t vector = 0; vector < kVectors; ++vector) {
      __builtin_prefetch(result.at(row) + vector * kLanes<Set>, /*rw=*/1);
    }
  }
  Sums<Set, kRows, kVectors> sums{};
  int64_t term = 0;
  for (; term + kTermsPerStep <= depth; term += kTermsPerStep) {
    // At this pace, 96 rows of the result take long enough to fetch the next panel.
    next.step<kLanes<Set> / 8>();
#pragma GCC unroll 8
    for (int64_t offset = 0; offset < kTermsPerStep; ++offset) {
      add_terms<Set, kRows, kVectors>(sums, block + term + offset,
                                      panel + (term + offset) * kTileColumns<Set>);
    }
  }
  for (; term < depth; ++term) {
    add_terms<Set, kRows, kVectors>(sums, block + term, panel + term * kTileColumns<Set>);
  }
#pragma GCC unroll 6
  for (int64_t row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int64_t vector = 0; vector < kVectors; ++vector) {
      typename Set::Lanes values{};
      if (options.adds) {
        load(values, result.at(row) + vector * kLanes<Set>);
      }
      store(result.at(row) + vector * kLanes<Set>, values + options.scale * sums[row][vector]);
    }
  }
}

template <typename Set, int64_t kRows, int64_t kVectors>
TESSERA_INLINED inline void multiply_tiles(Matrix result, const float* block, const float* panel,
                                           int64_t depth, const ProductOptions& options,
                                           Lookahead& next) {
  constexpr int64_t kAtOnce = std::min(kVectors, kTileColumns<Set> / kLanes<Set>);
  multiply_tile<Set, kRows, kAtOnce>(result, block, panel, depth, options, next);
  if constexpr (kVectors > kAtOnce) {
    result.data += kTileColumns<Set>;
    multiply_tile<Set, kRows, kVectors - kAtOnce>(
        result, block, panel + kMostDepth * kTileColumns<Set>, depth, options, next);
  }
}

void copy_rows(const Matrix& target, const Matrix& source) {
  for (int64_t row = 0; row < std::min(target.rows, source.rows); ++row) {
    std::copy_n(source.at(row), std::min(target.columns, source.columns), target.at(row));
  }
}

template <typename Set, int64_t kVectors>
void multiply_panel(const Matrix& result, const PackedOperands& packed, int64_t depth,
                    const ProductOptions& options, const Matrix& next_panel) {
  Set::run([&, result, depth, options]() TESSERA_INLINED {
    Lookahead next(next_panel);
    // A partial tile at the result's edge is computed in this buffer, and then copied.
    std::array<float, kTileRows * kPanelColumns<Set>> room{};
    const Matrix spare{room.data(), kTileRows, kVectors * kLanes<Set>, kPanelColumns<Set>};
    for (int64_t row = 0; row < result.rows; row += kTileRows) {
      const auto tile = result.rows_from(row, kTileRows);
      const bool is_whole = tile.rows % 2 == 0 && tile.columns == spare.columns;
      if (!is_whole && options.adds) {
        copy_rows(spare, tile);
      }
      const auto& target = is_whole ? tile : spare;
      for (int64_t term = 0; term < depth; term += options.longest_sum) {
        const float* block = &packed.block[row * kBlockStride + term];
        const float* panel = &packed.panel[term * kTileColumns<Set>];
        const int64_t terms = std::min(depth - term, options.longest_sum);
        const auto part = from_term(options, term);
        // Batches of 2^n tokens always leave two or four rows for the last tile.
        if (tile.rows > 4) {
          multiply_tiles<Set, kTileRows, kVectors>(target, block, panel, terms, part, next);
        } else if (tile.rows > 2) {
          multiply_tiles<Set, 4, kVectors>(target, block, panel, terms, part, next);
        } else {
          multiply_tiles<Set, 2, kVectors>(target, block, panel, terms, part, next);
        }
      }
      if (!is_whole) {
        copy_rows(tile, spare);
      }
    }
  });
}

/// `following` is the first panel that will be needed after those of `right`.
template <typename Set>
void multiply_block(const Matrix& result, const Matrix& left, const Matrix& right,
                    const ProductOptions& options, const Matrix& following) {
  constexpr std::array kByVectors{multiply_panel<Set, 1>, multiply_panel<Set, 2>,
                                  multiply_panel<Set, 3>, multiply_panel<Set, 4>};
  thread_local const auto packed = std::make_unique<PackedOperands>();
  const int64_t depth = left.columns;
  pack<Set>({packed->block.data(), round_up(left.rows, kTileRows), depth, kBlockStride}, left);
  for (int64_t first = 0; first < right.columns; first += kPanelColumns<Set>) {
    const auto panel = right.columns_from(first, kPanelColumns<Set>);
    const int64_t columns = round_up(panel.columns, kLanes<Set>);
    const int64_t end = first + panel.columns;
    for (int64_t column = 0; column < columns; column += kTileColumns<Set>) {
      const int64_t width = std::min(columns - column, kTileColumns<Set>);
      pack<Set>({&packed->panel[column * kMostDepth], depth, width, kTileColumns<Set>},
                panel.columns_from(column, width));
    }
    kByVectors[columns / kLanes<Set> - 1](
        result.columns_from(first, kPanelColumns<Set>), *packed, depth, options,
        end < right.columns ? right.columns_from(end, kPanelColumns<Set>) : following);
  }
}

template <typename Set>
void multiply_with(Set /*set*/, const Matrix& result, const Matrix& left, const Matrix& right,
                   const ProductOptions& options) {
  const int64_t rows = even_part(left.rows, kMostBlockRows, kRowUnit);
  const int64_t depth = even_part(left.columns, kMostDepth, kFloatsPerLine);
  for (int64_t row = 0; row < left.rows; row += rows) {
    for (int64_t term = 0; term < left.columns; term += depth) {
      const int64_t next = term + depth < left.columns ? term + depth : 0;
      multiply_block<Set>(result.rows_from(row, rows),
                          left.rows_from(row, rows).columns_from(term, depth),
                          right.rows_from(term, depth), from_term(options, term),
                          right.rows_from(next, depth).columns_from(0, kPanelColumns<Set>));
    }
  }
}

}  // namespace

void multiply(const Matrix& result, const Matrix& left, const Matrix& right,
              const ProductOptions& options) {
  vectorised([&](auto set) { multiply_with(set, result, left, right, options); });
}

void multiply_in_parallel(const Matrix& result, const Matrix& left, const Matrix& right,
                          const ProductOptions& options) {
  constexpr int64_t kFewestTermsPerThread = 1 << 20;
  const int64_t threads =
      std::clamp<int64_t>(result.rows * result.columns * left.columns / kFewestTermsPerThread, 1,
                          at::get_num_threads());
  // Each thread packs its own rows and columns, so the squarest parts cost the least.
  const auto packing = [&](int64_t bands) {
    return result.rows / bands + result.columns / (threads / bands);
  };
  int64_t bands = 1;
  for (int64_t other = 2; other <= threads; ++other) {
    bands = threads % other == 0 && packing(other) < packing(bands) ? other : bands;
  }
  const int64_t stripes = threads / bands;
  const int64_t rows = round_up(result.rows, bands * kTileRows) / bands;
  const int64_t columns = round_up(result.columns, stripes * kFloatsPerLine) / stripes;
  for_each_task(threads, [&](int64_t task) {
    const int64_t row = task / stripes * rows;
    const int64_t column = task % stripes * columns;
    if (row < result.rows && column < result.columns) {
      multiply(result.rows_from(row, rows).columns_from(column, columns), left.rows_from(row, rows),
               right.columns_from(column, columns), options);
    }
  });
}

}  // namespace tessera::detail
