#pragma once

#include <tessera/dtensor/attention.h>
#include <tessera/runtime/support/region.h>
#include <tessera/runtime/support/tensors.h>

namespace tessera::detail {

/// Attention of one rank's queries, which may be any part of the sequence, to all the keys.
/// The tensors are plain, and [batch, length, heads, size]. Heads may share keys.
struct LocalAttention {
  /// Where this rank's dropout lies in the random field of the whole batch.
  struct Dropout {
    /// The global indices of the rows and of the heads, on the host.
    at::Tensor rows;
    at::Tensor heads;
    int64_t key;
    int64_t all_heads;
    double chance;
  };

  /// Each query's largest logit, [batch, length, heads].
  at::Tensor largest() const;

  // These two take a block of queries at a time, with only the keys that the block can see.
  at::Tensor forward_in_blocks() const;
  /// The gradients of the query, the key and the value. It computes the weights again.
  Tensors backward_in_blocks(const at::Tensor& gradient) const;

  // These two use the CPU's fused kernel. It takes no `mask`, no dropout, and no wider values.
  /// The output, and each query's logsumexp.
  Tensors forward_fused() const;
  Tensors backward_fused(const at::Tensor& gradient, const at::Tensor& output,
                         const at::Tensor& logsumexp) const;

  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  /// The queries' indices in the sequence.
  Intervals queries;
  double scale;
  /// If it is, `mask` applies, and otherwise `bias`.
  bool is_causal;
  AttentionMask mask;
  /// Added to the logits, if it is defined. It broadcasts to [batch, heads, queries, keys].
  at::Tensor bias;
  std::optional<Dropout> dropout;
};

/// The set of the ascending integers in `indices`.
Intervals intervals_of(const at::Tensor& indices);

}  // namespace tessera::detail
