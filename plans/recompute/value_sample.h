#pragma once

#include <ATen/core/Tensor.h>

namespace tessera::detail {

/// A sample of this rank's values of a tensor, to check that a second pass gives the same.
class ValueSample {
 public:
  /// Whether the tensor can be compared, which takes a floating or complex dtype. Others, such as a
  /// kernel's workspace, may hold uninitialized memory.
  static bool suits(const at::Tensor& tensor);

  explicit ValueSample(const at::Tensor& tensor);

  /// Throws unless `again` has the same values, up to rounding in the dtype that the pass computes
  /// in. The message starts with `user`. A GPU compares by itself, so that the host does not wait.
  void check(const at::Tensor& again, at::ScalarType compute_dtype, std::string_view user) const;

 private:
  at::Tensor values_;
};

}  // namespace tessera::detail
