#pragma once

#include <ATen/core/Reduction.h>
#include <ATen/core/Tensor.h>

namespace tessera {

struct CrossEntropyOptions {
  int64_t ignore_index = -100;
  double label_smoothing = 0;
  /// The mean is over all ranks' targets that are not ignored.
  at::Reduction::Reduction reduction = at::Reduction::Mean;
};

/// The cross entropy of `logits` [..., classes] against `targets` [...], computed in at least fp32.
/// Either may be plain or distributed. Where the classes are sharded, ranks exchange three numbers
/// a target in one collective, and none in backward, so the full logits never exist.
/// It works on a few rows at a time, and keeps only the logits for backward, which must not change
/// until then. It can be differentiated once.
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                         const CrossEntropyOptions& options = {});

/// The last layer of a classifier, without a bias.
struct LinearHead {
  /// [classes, width].
  at::Tensor weight;
  /// The products are multiplied by `scale`, and then mapped to cap * tanh(x / cap).
  double scale = 1;
  std::optional<double> cap;
  /// Under FSDP, reduce-scatters the weight's gradient at once, so that only a shard of it waits
  /// for backward. Leave it off for a tied weight, whose two gradients are better added first.
  bool scatters_gradient = false;
};

/// The `cross_entropy` of the head's logits for `features` [..., width], as a sum or a mean. It
/// takes a chunk of rows at a time, and makes both gradients in the same pass, so the whole logits
/// never exist and no product is computed twice. Sharded classes cost one collective a chunk.
at::Tensor linear_cross_entropy(const at::Tensor& features, const LinearHead& head,
                                const at::Tensor& targets, const CrossEntropyOptions& options = {});

}  // namespace tessera
