#include <ATen/ATen.h>

#include <tessera/dtensor/attention.h>
#include <tessera/dtensor/extension.h>
#include <tessera/dtensor/ops/blockwise_attention.h>
#include <tessera/runtime/kernels/products.h>

namespace tessera {
namespace {

using detail::for_each_query;
using detail::product_dtype;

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
  auto needed = mask;
  needed.window = mask.window < key.size(1) ? mask.window : 0;
  const bool is_only_causal = needed.window == 0 && !mask.starts.defined() &&
                              !mask.padding.defined() && !detail::is_sharded(query, 1);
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
  return detail::attend_blockwise(query.to(dtype), key.to(dtype), value.to(dtype),
                                  {.scale = factor, .mask = needed, .dropout = dropout});
}

at::Tensor largest_logits(const at::Tensor& query, const at::Tensor& key, const AttentionMask& mask,
                          std::optional<double> scale) {
  const at::NoGradGuard no_grad;
  const auto dtype = product_dtype(query);
  return detail::largest_blockwise(query.to(dtype), key.to(dtype),
                                   {.scale = scale_or_default(scale, query), .mask = mask})
      .to(at::kFloat)
      .amax({0, 1});
}

}  // namespace tessera
