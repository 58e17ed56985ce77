#include <ATen/Parallel.h>

#include <tessera/dtensor/kernels/lanes.h>
#include <tessera/dtensor/kernels/product.h>
#include <tessera/dtensor/support/parallel.h>

// A tile of the result stays in registers while a block of `left` and a panel of `right` pass. Both
// are first copied into the order in which they are read. The next panel comes from memory while
// this one is multiplied, so a weight that meets few tokens costs no more a token than for many.
namespace tessera::detail {
namespace {

constexpr int64_t kTileRows = 6;
constexpr int64_t kPanelColumns = 4 * kLanes;
constexpr int64_t kMostDepth = 384;
/// A whole number of tiles and of squares to transpose.
constexpr int64_t kRowUnit = 48;
constexpr int64_t kMostBlockRows = 11 * kRowUnit;
/// An odd number of cache lines, so that rows do not evict each other.
constexpr int64_t kBlockStride = kMostDepth + kLanes;

struct PackedOperands {
  alignas(sizeof(Lanes)) std::array<float, kMostBlockRows * kBlockStride> block;
  alignas(sizeof(Lanes)) std::array<float, kMostDepth * kPanelColumns> panel;
};

/// The size of the fewest even parts of `count` that are at most `most`.
int64_t even_part(int64_t count, int64_t most, int64_t unit) {
  const int64_t parts = round_up(count, most) / most;
  return round_up(round_up(count, parts) / parts, unit);
}

/// Asks for a matrix's memory, a cache line at a time.
class Lookahead {
 public:
  explicit Lookahead(const Matrix& matrix) : left_(matrix.row_stride == 1 ? matrix.t() : matrix) {}

  TESSERA_INLINED void step() {
    if (left_.rows > 0) {
      __builtin_prefetch(left_.data + column_, /*rw=*/0, /*locality=*/2);
      column_ += kLanes;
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

/// Copies 16 by 16 values whose columns are adjacent in memory.
TESSERA_INLINED inline void transpose_square(float* target, int64_t target_stride,
                                             const float* source, int64_t source_stride) {
  std::array<Lanes, kLanes> lines;
#pragma GCC unroll 16
  for (int64_t line = 0; line < kLanes; ++line) {
    load(lines[line], source + line * source_stride);
  }
  // Four perfect shuffles make a transposition.
#pragma GCC unroll 4
  for (int pass = 0; pass < 4; ++pass) {
    const auto old = lines;
#pragma GCC unroll 8
    for (int64_t line = 0; line < kLanes / 2; ++line) {
      lines[2 * line] = __builtin_shufflevector(old[line], old[line + kLanes / 2], 0, 16, 1, 17, 2,
                                                18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      lines[2 * line + 1] = __builtin_shufflevector(old[line], old[line + kLanes / 2], 8, 24, 9, 25,
                                                    10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
  }
#pragma GCC unroll 16
  for (int64_t line = 0; line < kLanes; ++line) {
    store(target + line * target_stride, lines[line]);
  }
}

/// Copies as much as can be copied in whole vectors, and returns that part of `target`. The views
/// are copies, or each store might have changed them.
TESSERA_INLINED inline Matrix pack_vectors(Matrix target, Matrix source) {
  const int64_t columns = source.columns / kLanes * kLanes;
  if (source.column_stride == 1) {
    for (int64_t row = 0; row < source.rows; ++row) {
      for (int64_t column = 0; column < columns; column += kLanes) {
        Lanes values;
        load(values, source.at(row) + column);
        store(target.at(row) + column, values);
      }
    }
    return {target.data, source.rows, columns};
  }
  const int64_t rows = source.row_stride == 1 ? source.rows / kLanes * kLanes : 0;
  for (int64_t column = 0; column < columns; column += kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      transpose_square(target.at(row, column), target.row_stride, source.at(row, column),
                       source.column_stride);
    }
  }
  return {target.data, rows, columns};
}

/// Copies `source`, and fills the rest of `target` with zeros.
void pack(const Matrix& target, const Matrix& source) {
  const auto done = vectorised([=]() TESSERA_INLINED { return pack_vectors(target, source); });
  for (int64_t row = done.columns == target.columns ? done.rows : 0; row < target.rows; ++row) {
    for (int64_t column = row < done.rows ? done.columns : 0; column < target.columns; ++column) {
      const bool is_inside = row < source.rows && column < source.columns;
      *target.at(row, column) = is_inside ? *source.at(row, column) : 0;
    }
  }
}

template <int64_t kVectors>
using Sums = std::array<std::array<Lanes, kVectors>, kTileRows>;

template <int64_t kVectors>
TESSERA_INLINED inline void add_terms(Sums<kVectors>& sums, const float* left, const float* right) {
#pragma GCC unroll 6
  for (int64_t row = 0; row < kTileRows; ++row) {
#pragma GCC unroll 4
    for (int64_t vector = 0; vector < kVectors; ++vector) {
      Lanes values;
      load(values, right + vector * kLanes);
      sums[row][vector] += left[row * kBlockStride] * values;
    }
  }
}

template <int64_t kVectors>
TESSERA_INLINED inline void multiply_tile(const Matrix& result, const float* block,
                                          const float* panel, int64_t depth,
                                          const ProductOptions& options, Lookahead& next) {
  constexpr int64_t kTermsPerStep = 8;
  for (int64_t row = 0; row < kTileRows; ++row) {
    for (int64_t vector = 0; vector < kVectors; ++vector) {
      __builtin_prefetch(result.at(row) + vector * kLanes, /*rw=*/1);
    }
  }
  Sums<kVectors> sums{};
  int64_t term = 0;
  for (; term + kTermsPerStep <= depth; term += kTermsPerStep) {
    next.step();
#pragma GCC unroll 8
    for (int64_t offset = 0; offset < kTermsPerStep; ++offset) {
      add_terms<kVectors>(sums, block + term + offset, panel + (term + offset) * kPanelColumns);
    }
  }
  for (; term < depth; ++term) {
    add_terms<kVectors>(sums, block + term, panel + term * kPanelColumns);
  }
#pragma GCC unroll 6
  for (int64_t row = 0; row < kTileRows; ++row) {
#pragma GCC unroll 4
    for (int64_t vector = 0; vector < kVectors; ++vector) {
      Lanes values{};
      if (options.adds) {
        load(values, result.at(row) + vector * kLanes);
      }
      store(result.at(row) + vector * kLanes, values + options.scale * sums[row][vector]);
    }
  }
}

void copy_rows(const Matrix& target, const Matrix& source) {
  for (int64_t row = 0; row < std::min(target.rows, source.rows); ++row) {
    std::copy_n(source.at(row), std::min(target.columns, source.columns), target.at(row));
  }
}

template <int64_t kVectors>
void multiply_panel(const Matrix& result, const PackedOperands& packed, int64_t depth,
                    const ProductOptions& options, const Matrix& next_panel) {
  vectorised([&, result, depth, options]() TESSERA_INLINED {
    Lookahead next(next_panel);
    // A tile that the result's edge cuts is computed here.
    std::array<float, kTileRows * kPanelColumns> room{};
    const Matrix spare{room.data(), kTileRows, kVectors * kLanes, kPanelColumns};
    for (int64_t row = 0; row < result.rows; row += kTileRows) {
      const auto tile = result.rows_from(row, kTileRows);
      const bool is_whole = tile.rows == spare.rows && tile.columns == spare.columns;
      if (!is_whole && options.adds) {
        copy_rows(spare, tile);
      }
      multiply_tile<kVectors>(is_whole ? tile : spare, &packed.block[row * kBlockStride],
                              packed.panel.data(), depth, options, next);
      if (!is_whole) {
        copy_rows(tile, spare);
      }
    }
  });
}

/// `following` is the first panel that will be needed after those of `right`.
void multiply_block(const Matrix& result, const Matrix& left, const Matrix& right,
                    const ProductOptions& options, const Matrix& following) {
  constexpr std::array kByVectors{multiply_panel<1>, multiply_panel<2>, multiply_panel<3>,
                                  multiply_panel<4>};
  thread_local const auto packed = std::make_unique<PackedOperands>();
  const int64_t depth = left.columns;
  pack({packed->block.data(), round_up(left.rows, kTileRows), depth, kBlockStride}, left);
  for (int64_t first = 0; first < right.columns; first += kPanelColumns) {
    const auto panel = right.columns_from(first, kPanelColumns);
    const int64_t columns = round_up(panel.columns, kLanes);
    const int64_t end = first + panel.columns;
    pack({packed->panel.data(), depth, columns, kPanelColumns}, panel);
    kByVectors[columns / kLanes - 1](
        result.columns_from(first, kPanelColumns), *packed, depth, options,
        end < right.columns ? right.columns_from(end, kPanelColumns) : following);
  }
}

}  // namespace

void multiply(const Matrix& result, const Matrix& left, const Matrix& right,
              const ProductOptions& options) {
  const int64_t rows = even_part(left.rows, kMostBlockRows, kRowUnit);
  const int64_t depth = even_part(left.columns, kMostDepth, kLanes);
  for (int64_t row = 0; row < left.rows; row += rows) {
    for (int64_t term = 0; term < left.columns; term += depth) {
      const int64_t next = term + depth < left.columns ? term + depth : 0;
      multiply_block(result.rows_from(row, rows),
                     left.rows_from(row, rows).columns_from(term, depth),
                     right.rows_from(term, depth), {options.scale, options.adds || term > 0},
                     right.rows_from(next, depth).columns_from(0, kPanelColumns));
    }
  }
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
  const int64_t columns = round_up(result.columns, stripes * kLanes) / stripes;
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
