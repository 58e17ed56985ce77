#pragma once

#include <ATen/core/Tensor.h>

#include <tessera/runtime/support/region.h>

namespace tessera::detail {

/// Whether the intervals of each dim are equally long and equally far apart, or a dim has none.
bool is_evenly_spaced(const Region& positions);

/// The elements of `tensor` at `positions`, in row-major order but not always in that shape.
/// It is a view where the positions are evenly spaced, as they nearly always are.
at::Tensor piece_of(const at::Tensor& tensor, const Region& positions);

/// Hands out tensors to be filled in place of pieces of others.
class PieceWriter {
 public:
  /// A view of the piece where there is one, and otherwise a buffer.
  at::Tensor target(const at::Tensor& tensor, const Region& positions);
  /// Copies the buffers to their places.
  void finish();

 private:
  struct Buffered {
    at::Tensor tensor;
    Region positions;
    at::Tensor buffer;
  };
  std::vector<Buffered> buffered_;
};

}  // namespace tessera::detail
