#pragma once

#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/runtime/support/tensors.h>

namespace tessera::detail {

/// `forward(input)` for a linear map of plain tensors, whose gradient is `adjoint(gradient)`.
/// It saves nothing, and can be differentiated any number of times.
at::Tensor map_linearly(const at::Tensor& input, TensorFunction forward, TensorFunction adjoint);

/// Which rows of a plain tensor go to each member of a group, and where those from each belong.
struct RowExchange {
  /// For each member, ranges of rows, in the order in which they travel.
  using Pieces = std::vector<std::vector<Interval>>;

  /// One all-to-all, and one in backward. Records show `operation`, which must outlive the graph.
  at::Tensor operator()(const at::Tensor& rows, std::string_view operation) const;
  RowExchange reversed() const;

  std::shared_ptr<const Grid> grid;
  AxisMask axes;
  /// The name of the axis in records.
  std::string axis;
  Pieces sent;
  Pieces received;
  /// The rows that all members send together.
  int64_t total;
};

}  // namespace tessera::detail
