#include <ATen/ATen.h>

#include <tessera/dtensor/extension.h>
#include <tessera/models/attention.h>
#include <tessera/plans/autocast.h>

namespace tessera::models {
namespace {

/// For the last `queries` of `length` positions, which positions each may see.
at::Tensor earlier_or_same(int64_t queries, int64_t length, at::Device device) {
  return at::ones({queries, length}, at::dtype(at::kBool).device(device)).tril(length - queries);
}

bool has_cut_heads(const at::Tensor& tensor) {
  return detail::is_sharded(tensor, 2);
}

/// A copy of its KV head for each query head.
at::Tensor for_each_query(const at::Tensor& heads, const at::Tensor& query) {
  const int64_t group = query.size(2) / heads.size(2);
  if (group == 1) {
    return heads;
  }
  if (has_cut_heads(heads) || !has_cut_heads(query)) {
    return heads.repeat_interleave(group, 2);
  }
  // Ranks share a group, and summing its gradient by index needs no gather.
  const auto query_heads = at::arange(query.size(2), at::dtype(at::kLong).device(heads.device()));
  return heads.index_select(2, query_heads.floor_divide(group));
}

/// CUDA's kernel for fp32 or a mask takes no groups, and without it all the logits would be kept.
bool kernel_takes_groups(const at::Tensor& query, const at::Tensor& mask) {
  const bool is_narrow =
      query.element_size() == 2 || Autocast::current(query.device()) != at::kFloat;
  return query.is_cpu() || (is_narrow && !mask.defined());
}

at::Tensor scaled_logits(const at::Tensor& query, const at::Tensor& key, const at::Tensor& mask,
                         double scale) {
  const auto keys = for_each_query(key, query);
  // Scaled first, or the products might be past the range of fp16.
  const auto logits = at::matmul(query.transpose(1, 2) * scale, keys.permute({0, 2, 3, 1}));
  const auto visible =
      mask.defined() ? mask : earlier_or_same(query.size(1), key.size(1), query.device());
  return visible.is_floating_point() ? logits + visible : logits.masked_fill(~visible, -INFINITY);
}

double default_scale(const at::Tensor& query) {
  return 1 / std::sqrt(static_cast<double>(query.size(-1)));
}

}  // namespace

at::Tensor causal_mask(const at::Tensor& padding) {
  if (!padding.defined()) {
    return padding;
  }
  const auto causal = earlier_or_same(padding.size(1), padding.size(1), padding.device());
  return (padding.ne(0).unsqueeze(1).unsqueeze(1) & causal) | causal.triu();
}

at::Tensor attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                  const at::Tensor& mask, double dropout, std::optional<double> scale) {
  if (dropout > 0) {
    // A fused kernel's dropout would depend on the mesh.
    const auto logits = scaled_logits(query, key, mask, scale.value_or(default_scale(query)));
    const auto weights = at::dropout(logits.softmax(-1, at::kFloat), dropout, /*train=*/true);
    const auto values = for_each_query(value, query).transpose(1, 2);
    return at::matmul(weights.to(value.scalar_type()), values).transpose(1, 2);
  }
  if (query.size(2) != key.size(2) && !kernel_takes_groups(query, mask)) {
    return attend(query, for_each_query(key, query), for_each_query(value, query), mask, 0, scale);
  }
  return at::scaled_dot_product_attention(query.transpose(1, 2), key.transpose(1, 2),
                                          value.transpose(1, 2),
                                          mask.defined() ? std::optional(mask) : std::nullopt, 0,
                                          /*is_causal=*/!mask.defined(), scale,
                                          /*enable_gqa=*/query.size(2) != key.size(2))
      .transpose(1, 2);
}

at::Tensor largest_logits(const at::Tensor& query, const at::Tensor& key, const at::Tensor& mask) {
  const at::NoGradGuard no_grad;
  // A few queries at a time, or memory would grow with the square of the length. The last come
  // first, so that the memory of their logits serves all the others.
  constexpr int64_t kQueries = 128;
  const auto keys = for_each_query(key, query);
  at::Tensor largest;
  for (int64_t end = query.size(1); end > 0; end -= kQueries) {
    const int64_t begin = std::max<int64_t>(end - kQueries, 0);
    const bool has_rows = mask.defined() && mask.dim() > 1 && mask.size(-2) > 1;
    const auto logits =
        scaled_logits(query.slice(1, begin, end), mask.defined() ? keys : keys.slice(1, 0, end),
                      has_rows ? mask.slice(-2, begin, end) : mask, default_scale(query));
    const auto own = logits.amax({2, 3});
    largest = largest.defined() ? at::maximum(largest, own) : own;
  }
  return largest.to(at::kFloat).amax(0);
}

}  // namespace tessera::models
