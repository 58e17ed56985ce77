#pragma once

#include <tessera/dtensor/attention.h>

// Attention that LibTorch's fused kernels cannot do: with the masks of AttentionMask, with a
// dropout that is the same on every mesh, or on a sequence that is sharded. There each rank keeps
// its queries, and gathers the keys and values, in backward again.
namespace tessera::detail {

struct BlockwiseOptions {
  double scale;
  /// If it is, `mask` and `dropout` apply, and otherwise `bias`.
  bool is_causal = true;
  AttentionMask mask;
  double dropout = 0;
  /// Has four dims, and is added to the logits [batch, heads, queries, keys]. It gets no gradient.
  at::Tensor bias;
};

/// The three tensors are [batch, length, heads, size], and have one dtype.
at::Tensor attend_blockwise(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const BlockwiseOptions& options);
/// Each query's largest logit, [batch, length, heads].
at::Tensor largest_blockwise(const at::Tensor& query, const at::Tensor& key,
                             const BlockwiseOptions& options);

/// A copy of its KV head for each query head.
at::Tensor for_each_query(const at::Tensor& heads, const at::Tensor& query);

/// The tensor, with its sharding of `dim` marked as storage-only. Autograd then saves only the
/// shard, and the gradient is reduce-scattered back to it.
at::Tensor gathered_at_each_use(const at::Tensor& tensor, int64_t dim);

}  // namespace tessera::detail
