#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include <tessera/dtensor/attention.h>
#include <tessera/dtensor/ops/blockwise_attention.h>
#include <tessera/dtensor/tensor/state.h>

namespace tessera {
namespace {

bool has_sharded_heads(const at::Tensor& tensor) {
  const auto* state = detail::state_of(tensor);
  return state != nullptr && !state->spec->layout.cuts_of(2).empty();
}

/// A copy of its KV head for each query head.
at::Tensor for_each_query(const at::Tensor& heads, const at::Tensor& query) {
  const int64_t group = query.size(2) / heads.size(2);
  if (group == 1) {
    return heads;
  }
  if (has_sharded_heads(heads) || !has_sharded_heads(query)) {
    return heads.repeat_interleave(group, 2);
  }
  // A group of query heads spans ranks. The gradient of `index_select` needs no all-gather there.
  const auto query_heads = at::arange(query.size(2), at::dtype(at::kLong).device(heads.device()));
  return heads.index_select(2, query_heads.floor_divide(group));
}

/// The dtype that a matrix product of `tensor` would run in.
at::ScalarType product_dtype(const at::Tensor& tensor) {
  const auto device = tensor.device().type();
  return at::autocast::is_autocast_enabled(device) && tensor.scalar_type() != at::kDouble
             ? at::autocast::get_autocast_dtype(device)
             : tensor.scalar_type();
}

at::Tensor attend_fused(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                        const std::optional<at::Tensor>& visible, double scale) {
  // CUDA's fused kernel for fp32 or a mask lacks grouped-query attention, and the unfused path
  // would keep all the logits. So there each query head gets its own KV head.
  const bool takes_groups =
      query.is_cpu() || (c10::elementSize(product_dtype(query)) == 2 && !visible);
  if (query.size(2) != key.size(2) && !takes_groups) {
    return attend_fused(query, for_each_query(key, query), for_each_query(value, query), visible,
                        scale);
  }
  return at::scaled_dot_product_attention(query.transpose(1, 2), key.transpose(1, 2),
                                          value.transpose(1, 2), visible, 0,
                                          /*is_causal=*/!visible, scale,
                                          /*enable_gqa=*/query.size(2) != key.size(2))
      .transpose(1, 2);
}

double scale_or_default(std::optional<double> scale, const at::Tensor& query) {
  return scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
}

}  // namespace

at::Tensor AttentionMask::visible(std::pair<int64_t, int64_t> queries,
                                  std::pair<int64_t, int64_t> keys, at::Device device) const {
  const auto indices = at::dtype(at::kLong).device(device);
  const auto own =
      (query_index.defined() ? query_index : at::arange(queries.first, queries.second, indices))
          .view({1, -1, 1});
  const auto other = at::arange(keys.first, keys.second, indices);
  auto seen = other.le(own);
  if (window > 0) {
    seen = seen & other.gt(own - window);
  }
  if (starts.defined()) {
    seen = seen & starts.slice(1, queries.first, queries.second).unsqueeze(2).le(other);
  }
  if (padding.defined()) {
    seen = seen & (padding.slice(1, keys.first, keys.second).ne(0).unsqueeze(1) | other.eq(own));
  }
  return seen.unsqueeze(1);
}

at::Tensor attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                  const AttentionMask& mask, double dropout, std::optional<double> scale) {
  const double factor = scale_or_default(scale, query);
  if (mask.query_index.defined()) {
    TORCH_CHECK(query.size(1) == 1 && dropout == 0,
                "attend: a cache serves one query at a time, with no dropout.");
    return attend_fused(query, key, value, mask.visible({0, 1}, {0, key.size(1)}, query.device()),
                        factor);
  }
  TORCH_CHECK(query.size(1) == key.size(1), "attend: there are ", query.size(1), " queries and ",
              key.size(1), " keys. For the keys of a cache, set the mask's query_index.");
  const bool is_only_causal = (mask.window == 0 || mask.window >= key.size(1)) &&
                              !mask.starts.defined() && !mask.padding.defined();
  // LibTorch's fused kernels draw a dropout that depends on the mesh, and need keys and values of
  // the same head size.
  if (is_only_causal && dropout == 0 && value.size(3) == key.size(3)) {
    return attend_fused(query, key, value, std::nullopt, factor);
  }
  // On a GPU, computing the logits again for each part of the values is cheaper than writing them.
  if (is_only_causal && dropout == 0 && !query.is_cpu() && value.size(3) % key.size(3) == 0) {
    auto parts = value.split(key.size(3), 3);
    for (auto& part : parts) {
      part = attend_fused(query, key, part, std::nullopt, factor);
    }
    return at::cat(parts, 3);
  }
  const auto dtype = product_dtype(query);
  return detail::attend_blockwise(query.to(dtype), for_each_query(key.to(dtype), query),
                                  for_each_query(value.to(dtype), query), mask, dropout, factor);
}

at::Tensor largest_logits(const at::Tensor& query, const at::Tensor& key, const AttentionMask& mask,
                          std::optional<double> scale) {
  const at::NoGradGuard no_grad;
  // A few queries at a time, or memory would grow with the square of the length. The last come
  // first, so that the memory of their logits serves all the others.
  constexpr int64_t kQueries = 128;
  const auto keys = for_each_query(key, query).permute({0, 2, 3, 1});
  at::Tensor largest;
  for (int64_t end = query.size(1); end > 0; end -= kQueries) {
    const int64_t begin = std::max<int64_t>(end - kQueries, 0);
    // Scaled first, or the products might be past the range of fp16.
    const auto queries =
        query.slice(1, begin, end).transpose(1, 2) * scale_or_default(scale, query);
    const auto own =
        queries.matmul(keys.slice(3, 0, end))
            .masked_fill(~mask.visible({begin, end}, {0, end}, query.device()), -INFINITY)
            .amax({2, 3});
    largest = largest.defined() ? at::maximum(largest, own) : own;
  }
  return largest.to(at::kFloat).amax(0);
}

}  // namespace tessera
