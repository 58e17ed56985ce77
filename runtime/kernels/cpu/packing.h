#pragma once

// Copies a matrix with any strides into one whose rows are adjacent in memory.

#include <array>

#include <tessera/runtime/kernels/cpu/lanes.h>
#include <tessera/runtime/kernels/cpu/matrix.h>

namespace tessera::detail {

/// Copies a square, a vector wide, whose columns are adjacent in memory.
template <typename Set>
  requires(kLanes<Set> == 16)
TESSERA_INLINED inline void transpose_square(float* target, int64_t target_stride,
                                             const float* source, int64_t source_stride) {
  std::array<typename Set::Lanes, 16> lines;
#pragma GCC unroll 16
  for (int64_t line = 0; line < 16; ++line) {
    load(lines[line], source + line * source_stride);
  }
  // Four perfect shuffles make a transposition.
#pragma GCC unroll 4
  for (int pass = 0; pass < 4; ++pass) {
    const auto old = lines;
#pragma GCC unroll 8
    for (int64_t line = 0; line < 8; ++line) {
      lines[2 * line] = __builtin_shufflevector(old[line], old[line + 8], 0, 16, 1, 17, 2, 18, 3,
                                                19, 4, 20, 5, 21, 6, 22, 7, 23);
      lines[2 * line + 1] = __builtin_shufflevector(old[line], old[line + 8], 8, 24, 9, 25, 10, 26,
                                                    11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
  }
#pragma GCC unroll 16
  for (int64_t line = 0; line < 16; ++line) {
    store(target + line * target_stride, lines[line]);
  }
}

/// AVX2 shuffles quickly only within half a vector, so the halves are paired as they are loaded.
template <typename Set>
  requires(kLanes<Set> == 8)
TESSERA_INLINED inline void transpose_square(float* target, int64_t target_stride,
                                             const float* source, int64_t source_stride) {
  using Half [[gnu::vector_size(16)]] = float;
#pragma GCC unroll 2
  for (int64_t first = 0; first < 8; first += 4) {
    std::array<typename Set::Lanes, 4> lines;
#pragma GCC unroll 4
    for (int64_t line = 0; line < 4; ++line) {
      Half low;
      Half high;
      load(low, source + line * source_stride + first);
      load(high, source + (line + 4) * source_stride + first);
      lines[line] = __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
    }
#pragma GCC unroll 2
    for (int pass = 0; pass < 2; ++pass) {
      const auto old = lines;
#pragma GCC unroll 2
      for (int64_t line = 0; line < 2; ++line) {
        lines[2 * line] =
            __builtin_shufflevector(old[line], old[line + 2], 0, 8, 1, 9, 4, 12, 5, 13);
        lines[2 * line + 1] =
            __builtin_shufflevector(old[line], old[line + 2], 2, 10, 3, 11, 6, 14, 7, 15);
      }
    }
#pragma GCC unroll 4
    for (int64_t line = 0; line < 4; ++line) {
      store(target + (first + line) * target_stride, lines[line]);
    }
  }
}

/// Copies as much as can be copied in whole vectors, and returns that part of `target`. The views
/// are passed by value, or the compiler would have to reload their fields after each store.
template <typename Set>
TESSERA_INLINED inline Matrix pack_vectors(Matrix target, Matrix source) {
  const int64_t columns = source.columns / kLanes<Set> * kLanes<Set>;
  if (source.column_stride == 1) {
    for (int64_t row = 0; row < source.rows; ++row) {
      for (int64_t column = 0; column < columns; column += kLanes<Set>) {
        typename Set::Lanes values;
        load(values, source.at(row) + column);
        store(target.at(row) + column, values);
      }
    }
    return {target.data, source.rows, columns};
  }
  const int64_t rows = source.row_stride == 1 ? source.rows / kLanes<Set> * kLanes<Set> : 0;
  for (int64_t column = 0; column < columns; column += kLanes<Set>) {
    for (int64_t row = 0; row < rows; row += kLanes<Set>) {
      transpose_square<Set>(target.at(row, column), target.row_stride, source.at(row, column),
                            source.column_stride);
    }
  }
  return {target.data, rows, columns};
}

/// Copies `source`, and fills the rest of `target` with zeros.
template <typename Set>
void pack(const Matrix& target, const Matrix& source) {
  const auto done = Set::run([=]() TESSERA_INLINED { return pack_vectors<Set>(target, source); });
  for (int64_t row = done.columns == target.columns ? done.rows : 0; row < target.rows; ++row) {
    for (int64_t column = row < done.rows ? done.columns : 0; column < target.columns; ++column) {
      const bool is_inside = row < source.rows && column < source.columns;
      *target.at(row, column) = is_inside ? *source.at(row, column) : 0;
    }
  }
}

}  // namespace tessera::detail
