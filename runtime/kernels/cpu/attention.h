#pragma once

#include <tessera/runtime/support/tensors.h>

namespace tessera::detail {

/// Attention in fp32 with no dropout. The tensors are [batch, heads, length, size], none is
/// empty, and each KV head serves an equal run of query heads. Memory is linear in the lengths.
/// Results are those of `_scaled_dot_product_flash_attention_for_cpu` and its backward.
struct CpuAttention {
  /// The output and each query's logsumexp.
  Tensors forward() const;
  /// The gradients of the query, key and value.
  Tensors backward(const at::Tensor& gradient, const at::Tensor& output,
                   const at::Tensor& logsumexp) const;

  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  /// Added to the logits, if it is defined: [batch, heads, queries, keys].
  at::Tensor mask;
  float scale;
  bool is_causal;
};

}  // namespace tessera::detail
