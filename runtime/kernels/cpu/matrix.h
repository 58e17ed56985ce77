#pragma once

#include <ATen/core/Tensor.h>

namespace tessera::detail {

/// A view of fp32 values with any strides.
struct Matrix {
  /// The last two dims of a CPU tensor, at these indices of the dims before them.
  static Matrix of(const at::Tensor& tensor, at::IntArrayRef indices = {}) {
    auto* data = tensor.data_ptr<float>();
    for (int64_t dim = 0; dim < std::ssize(indices); ++dim) {
      data += indices[dim] * tensor.stride(dim);
    }
    return {data, tensor.size(-2), tensor.size(-1), tensor.stride(-2), tensor.stride(-1)};
  }

  float* at(int64_t row, int64_t column = 0) const {
    return data + row * row_stride + column * column_stride;
  }

  /// These two stop at the matrix's end.
  Matrix rows_from(int64_t first, int64_t most) const {
    return {at(first), std::min(most, rows - first), columns, row_stride, column_stride};
  }
  Matrix columns_from(int64_t first, int64_t most) const { return t().rows_from(first, most).t(); }

  Matrix t() const { return {data, columns, rows, column_stride, row_stride}; }

  float* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
};

}  // namespace tessera::detail
