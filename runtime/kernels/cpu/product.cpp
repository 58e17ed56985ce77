#include <ATen/Parallel.h>

#include <tessera/runtime/kernels/cpu/packing.h>
#include <tessera/runtime/kernels/cpu/product.h>
#include <tessera/runtime/kernels/cpu/product_tile.h>
#include <tessera/runtime/support/parallel.h>

// A blocked matrix product. A block of `left` stays in the core's second cache while the panels of
// `right` pass by it. Both are first packed into the order in which they are read. What is packed
// next is prefetched meanwhile, which hides the cost of reading a weight even for few tokens.
namespace tessera::detail {
namespace {

/// A whole number of tiles and of squares to transpose.
constexpr int64_t kRowUnit = 48;
constexpr int64_t kMostBlockRows = 11 * kRowUnit;

/// Each has room for one more tile, which the last tile prefetches.
template <typename Set>
struct PackedOperands {
  static constexpr int64_t kRows = kMostBlockRows + kTileRows;
  using Sizes = Tiling<Set>;

  alignas(64) std::array<float, Sizes::kPanelDepth * Sizes::kPanelColumns> panel;
  alignas(64) std::array<float, kRows * Sizes::kPanelColumns> carried;
  alignas(64) std::array<float, kMostDepth / Sizes::kPanelDepth * kRows * Sizes::kRowStride> block;
};

/// The part size that divides `count` evenly into the fewest parts of at most `most`, rounded up to
/// a multiple of `unit`.
int64_t even_part(int64_t count, int64_t most, int64_t unit) {
  const int64_t parts = round_up(count, most) / most;
  return round_up(round_up(count, parts) / parts, unit);
}

template <typename Set, int64_t kRows, int64_t kVectors>
TESSERA_INLINED inline void multiply_strips(ProductTile<Set>& tile) {
  constexpr int64_t kWidth = Tiling<Set>::kTileColumns;
  constexpr int64_t kAtOnce = std::min(kVectors, kWidth / kLanes<Set>);
  tile.template multiply<kRows, kAtOnce>(0);
  if constexpr (kVectors > kAtOnce) {
    tile.template multiply<kRows, kVectors - kAtOnce>(kWidth);
  }
}

void copy_rows(const Matrix& target, const Matrix& source) {
  for (int64_t row = 0; row < std::min(target.rows, source.rows); ++row) {
    std::copy_n(source.at(row), std::min(target.columns, source.columns), target.at(row));
  }
}

/// Moves a tile down all the rows of `result`.
template <typename Set, int64_t kVectors>
void multiply_panel(const Matrix& result, const ProductTile<Set>& first_tile) {
  using Sizes = Tiling<Set>;
  Set::run([&, result]() TESSERA_INLINED {
    auto tile = first_tile;
    // A partial tile at the result's edge is computed in this buffer, and then copied.
    std::array<float, kTileRows * Sizes::kPanelColumns> room{};
    const Matrix spare{room.data(), kTileRows, kVectors * kLanes<Set>, Sizes::kPanelColumns};
    for (int64_t row = 0; row < result.rows; row += kTileRows) {
      const auto place = result.rows_from(row, kTileRows);
      const bool uses_spare =
          tile.ends_sums && (place.rows % 2 != 0 || place.columns != spare.columns);
      if (uses_spare && tile.adds) {
        copy_rows(spare, place);
      }
      tile.result = uses_spare ? spare.data : place.data;
      tile.result_stride = uses_spare ? spare.row_stride : place.row_stride;
      // Batches of 2^n tokens always leave two or four rows for the last tile.
      if (place.rows > 4) {
        multiply_strips<Set, kTileRows, kVectors>(tile);
      } else if (place.rows > 2) {
        multiply_strips<Set, 4, kVectors>(tile);
      } else {
        multiply_strips<Set, 2, kVectors>(tile);
      }
      if (uses_spare) {
        copy_rows(place, spare);
      }
      tile.rows += kTileRows * Sizes::kRowStride;
      tile.carried += kTileRows * Sizes::kPanelColumns;
    }
  });
}

/// The rows and terms of a product that are multiplied at once.
struct ProductBlock {
  Matrix left;
  Matrix right;
};

template <typename Set>
void multiply_block(const Matrix& result, const ProductBlock& block, const ProductBlock& following,
                    bool adds) {
  using Sizes = Tiling<Set>;
  constexpr std::array kByVectors{multiply_panel<Set, 1>, multiply_panel<Set, 2>,
                                  multiply_panel<Set, 3>, multiply_panel<Set, 4>};
  thread_local const auto packed = std::make_unique<PackedOperands<Set>>();
  const auto panel_of = [](const ProductBlock& owner, int64_t term, int64_t column) {
    return owner.right.rows_from(term, Sizes::kPanelDepth)
        .columns_from(column, Sizes::kPanelColumns);
  };
  const auto rows_of = [](const ProductBlock& owner, int64_t term) {
    return owner.left.columns_from(term, Sizes::kPanelDepth);
  };
  const int64_t rows = round_up(result.rows, kTileRows);
  for (int64_t first = 0; first < result.columns; first += Sizes::kPanelColumns) {
    float* packed_rows = packed->block.data();
    for (int64_t term = 0; term < block.left.columns; term += Sizes::kPanelDepth) {
      const auto panel = panel_of(block, term, first);
      const int64_t depth = panel.rows;
      const int64_t columns = round_up(panel.columns, kLanes<Set>);
      if (first == 0) {
        pack<Set>({packed_rows, rows, depth, Sizes::kRowStride}, rows_of(block, term));
      }
      int64_t steps = 0;
      for (int64_t column = 0; column < columns; column += Sizes::kTileColumns) {
        const int64_t width = std::min(columns - column, Sizes::kTileColumns);
        pack<Set>({&packed->panel[column * Sizes::kPanelDepth], depth, width, Sizes::kTileColumns},
                  panel.columns_from(column, width));
        steps += rows / kTileRows * (depth / kTermsPerStep);
      }
      const bool ends_sums = term + depth == block.left.columns;
      const bool ends_block = ends_sums && first + panel.columns == result.columns;
      const auto& owner = ends_block ? following : block;
      const int64_t next_term = ends_sums ? 0 : term + depth;
      const int64_t next_first = ends_block ? 0 : first + (ends_sums ? panel.columns : 0);
      kByVectors[columns / kLanes<Set> - 1](
          result.columns_from(first, Sizes::kPanelColumns),
          {.rows = packed_rows,
           .panel = packed->panel.data(),
           .depth = depth,
           .carried = packed->carried.data(),
           .starts_sums = term == 0,
           .ends_sums = ends_sums,
           .adds = adds,
           .next_panel = {panel_of(owner, next_term, next_first), steps},
           .next_rows = {next_first == 0 ? rows_of(owner, next_term) : Matrix(), steps}});
      packed_rows += rows * Sizes::kRowStride;
    }
  }
}

template <typename Set>
void multiply_with(Set /*set*/, const Matrix& result, const Matrix& left, const Matrix& right,
                   bool adds) {
  const int64_t rows = even_part(left.rows, kMostBlockRows, kRowUnit);
  const int64_t depth = even_part(left.columns, kMostDepth, kFloatsPerLine);
  const auto block_at = [&](int64_t row, int64_t term) {
    return row < left.rows ? ProductBlock{left.rows_from(row, rows).columns_from(term, depth),
                                          right.rows_from(term, depth)}
                           : ProductBlock{};
  };
  for (int64_t row = 0; row < left.rows; row += rows) {
    for (int64_t term = 0; term < left.columns; term += depth) {
      const bool is_last = term + depth >= left.columns;
      multiply_block<Set>(result.rows_from(row, rows), block_at(row, term),
                          is_last ? block_at(row + rows, 0) : block_at(row, term + depth),
                          adds || term > 0);
    }
  }
}

}  // namespace

void multiply(const Matrix& result, const Matrix& left, const Matrix& right, bool adds) {
  vectorised([&](auto set) { multiply_with(set, result, left, right, adds); });
}

void multiply_in_parallel(const Matrix& result, const Matrix& left, const Matrix& right,
                          bool adds) {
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
               right.columns_from(column, columns), adds);
    }
  });
}

}  // namespace tessera::detail
