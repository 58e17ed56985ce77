#pragma once

#include <ATen/core/Tensor.h>

// Causal attention on [batch, length, heads, size], with as many KV heads as query heads or fewer.
namespace tessera::models {

/// [batch, 1, length, length], true where a token may look, from `padding` [batch, length], which
/// is zero at padding. A padding token sees itself, so no row is empty. Undefined stays undefined.
at::Tensor causal_mask(const at::Tensor& padding);

/// An undefined `mask` is the causal one. The default scale is 1 / sqrt(size).
at::Tensor attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                  const at::Tensor& mask, double dropout,
                  std::optional<double> scale = std::nullopt);

/// Each query head's largest scaled product with a key that it may see, over the whole batch.
at::Tensor largest_logits(const at::Tensor& query, const at::Tensor& key, const at::Tensor& mask);

}  // namespace tessera::models
