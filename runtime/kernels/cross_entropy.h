#pragma once

#include <ATen/core/Tensor.h>

// The two passes of cross entropy over a rank's logits, which are [rows, classes].
namespace tessera::detail {

/// [3, rows], in fp32 or wider: each row's largest logit, the sum of `exp(logits - largest)`, and
/// the sum of its logits if `needs_sums`. The largest is finite even for a row with no class.
at::Tensor logit_statistics_by_ops(const at::Tensor& logits, bool needs_sums);

/// The gradient is `exp(logits - top) * scales - upstream * smoothing_share`, plus `at_targets` in
/// the `columns` of the targets. All tensors but `logits` are [rows, 1].
struct LogitGradient {
  at::Tensor logits;
  at::Tensor top;
  at::Tensor scales;
  at::Tensor upstream;
  /// The label smoothing, divided by the number of classes on all ranks.
  double smoothing_share;
  at::Tensor columns;
  at::Tensor at_targets;
  /// Whether the result may take the memory of `logits`, which is dense.
  bool may_overwrite = false;
};

/// In the dtype of the logits.
at::Tensor logit_gradient_by_ops(const LogitGradient& terms);

/// Both passes take a few rows at a time, so that no fp32 copy of all the logits is made. A device
/// can reuse that loop with another size of chunk, or with its own code for a chunk.
struct ChunkedLogits {
  static ChunkedLogits by_ops(int64_t elements);

  at::Tensor statistics(const at::Tensor& logits, bool needs_sums) const;
  at::Tensor gradient(const LogitGradient& terms) const;

  /// About how many logits a chunk has.
  int64_t elements;
  /// Raises `top` to each row's largest logit, and sets `mass` to the sum of `exp(logits - top)`.
  void (*measure)(const at::Tensor& top, const at::Tensor& mass, const at::Tensor& logits);
  /// `result = exp(logits - top) * scales`, where the last two are columns.
  void (*exponentiate)(const at::Tensor& result, const at::Tensor& logits, const at::Tensor& top,
                       const at::Tensor& scales);
};

}  // namespace tessera::detail
