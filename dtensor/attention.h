#pragma once

#include <ATen/core/Tensor.h>

// Causal attention on plain or distributed tensors [batch, length, heads, size], with as many KV
// heads as query heads or fewer. Its memory is linear in the length, under any mask and dropout.
// Where the length is sharded, each rank computes its own queries.
namespace tessera {

/// Which keys a query sees: itself and those before it, less what these fields hide.
struct AttentionMask {
  /// A boolean mask [batch or 1, 1, queries, keys] for these ranges of queries and keys, true where
  /// the query sees the key.
  at::Tensor visible(std::pair<int64_t, int64_t> queries, std::pair<int64_t, int64_t> keys,
                     at::Device device) const;

  /// A query sees this many tokens, itself included. Zero is no limit.
  int64_t window = 0;
  /// [batch, length]: the index at which each token's document starts. It sees nothing before that.
  at::Tensor starts;
  /// [batch, keys], zero at padding. A padding token sees itself, so that no row is empty.
  at::Tensor padding;
  /// [1]: set only when a single query attends to a KV cache, to its index among the cached keys.
  at::Tensor query_index;
};

/// Attention under `mask`. It skips the work that a window or the start of a document hides.
/// Dropout is the same on every mesh. The default scale is 1 / sqrt(size).
at::Tensor attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                  const AttentionMask& mask = {}, double dropout = 0,
                  std::optional<double> scale = std::nullopt);

/// Each query head's largest scaled product with a key that it may see, over the whole batch.
at::Tensor largest_logits(const at::Tensor& query, const at::Tensor& key,
                          const AttentionMask& mask = {},
                          std::optional<double> scale = std::nullopt);

}  // namespace tessera
