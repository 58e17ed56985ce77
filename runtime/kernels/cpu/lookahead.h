#pragma once

#include <algorithm>

#include <tessera/runtime/kernels/cpu/lanes.h>
#include <tessera/runtime/kernels/cpu/matrix.h>

namespace tessera::detail {

inline constexpr int64_t kFloatsPerLine = 16;

/// Brings a matrix into the core's second cache, evenly over a number of steps. A core can wait for
/// only about ten cache lines at once, and asking for more stalls its arithmetic.
template <int64_t kFloatsAtOnce>
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const Matrix& matrix, int64_t steps) {
    const auto runs = matrix.column_stride == 1 ? matrix : matrix.t();
    next_ = runs.data;
    pieces_in_run_ = left_in_run_ = round_up(runs.columns, kFloatsAtOnce) / kFloatsAtOnce;
    gap_ = runs.row_stride - pieces_in_run_ * kFloatsAtOnce;
    left_ = runs.rows * pieces_in_run_;
    pace_ = steps > 0 ? round_up(left_, steps) / steps : 0;
  }

  TESSERA_INLINED void step() {
#pragma GCC unroll 1
    for (int64_t pieces = std::min(pace_, left_); pieces > 0; --pieces, --left_) {
#pragma GCC unroll 4
      for (int64_t line = 0; line < kFloatsAtOnce; line += kFloatsPerLine) {
        __builtin_prefetch(next_ + line, /*rw=*/0, /*locality=*/2);
      }
      const bool ends_run = --left_in_run_ == 0;
      next_ += kFloatsAtOnce + (ends_run ? gap_ : 0);
      left_in_run_ = ends_run ? pieces_in_run_ : left_in_run_;
    }
  }

 private:
  const float* next_ = nullptr;
  /// A run is a row or a column, whichever is adjacent in memory. It is fetched in pieces.
  int64_t pieces_in_run_ = 0;
  int64_t left_in_run_ = 0;
  int64_t gap_ = 0;
  int64_t left_ = 0;
  int64_t pace_ = 0;
};

}  // namespace tessera::detail
