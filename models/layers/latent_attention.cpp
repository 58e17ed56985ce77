#include <tessera/models/decoder.h>

namespace tessera::models {
namespace {

/// DeepSeek's attention. Queries, keys and values are made from narrow latents. A head has plain
/// channels and then rotated ones, and all heads share the key's rotated channels.
class LatentAttentionImpl final : public AttentionImpl {
 public:
  LatentAttentionImpl(const DecoderParts& parts, int64_t layer)
      : AttentionImpl(parts, layer), sizes_(parts.latent.value()) {
    const auto& shape = parts.shape;
    const auto linear = [&](const char* name, int64_t inputs, int64_t outputs, bool bias = false) {
      return register_module(name,
                             nn::Linear(torch::nn::LinearOptions(inputs, outputs).bias(bias)));
    };
    // `transformers` gives these norms its default epsilon, whatever the config says.
    const auto norm = [&](const char* name, int64_t width) {
      return register_module(name, RMSNorm(width, 1e-6));
    };
    const int64_t queries = heads_ * (sizes_.plain_size + head_size_);
    if (const auto rank = sizes_.query_rank) {
      q_a_proj_ = linear("q_a_proj", shape.hidden_size, *rank, shape.attention_bias);
      q_a_layernorm_ = norm("q_a_layernorm", *rank);
      q_proj = linear("q_b_proj", *rank, queries);
    } else {
      q_proj = linear("q_proj", shape.hidden_size, queries);
    }
    kv_a_proj_ = linear("kv_a_proj_with_mqa", shape.hidden_size, sizes_.key_rank + head_size_,
                        shape.attention_bias);
    kv_a_layernorm_ = norm("kv_a_layernorm", sizes_.key_rank);
    kv_b_proj_ =
        linear("kv_b_proj", sizes_.key_rank, heads_ * (sizes_.plain_size + sizes_.value_size));
    shared_key_ = register_module("shared_key", Hooked<torch::nn::IdentityImpl>());
  }

  /// The rotated key is shared, so a query's rotated channels take the key's scale too.
  void scale_heads(const at::Tensor& query_scales, const at::Tensor& key_scales) override {
    const auto scale = [&](const nn::Linear& layer, const at::Tensor& of_plain,
                           const at::Tensor& of_rest, int64_t rest) {
      const auto rows = at::cat({of_plain.unsqueeze(1).expand({-1, sizes_.plain_size}),
                                 of_rest.unsqueeze(1).expand({-1, rest})},
                                1);
      layer->weight.mul_(rows.view({-1, 1}));
    };
    scale(q_proj, query_scales, query_scales * key_scales, head_size_);
    scale(kv_b_proj_, key_scales, at::ones_like(key_scales), sizes_.value_size);
  }

 private:
  Heads project(const at::Tensor& input, const Rotation& rotation) override {
    const auto rotate = [&](const at::Tensor& heads) {
      return rotation(sizes_.pairs_neighbours ? heads.unflatten(3, {-1, 2}).mT().flatten(3)
                                              : heads);
    };
    const auto split_heads = [&](const at::Tensor& features, int64_t rest) {
      return features.unflatten(2, {heads_, sizes_.plain_size + rest})
          .split_with_sizes({sizes_.plain_size, rest}, 3);
    };
    const auto queries =
        split_heads(q_proj(q_a_proj_ ? q_a_layernorm_(q_a_proj_(input)) : input), head_size_);
    const auto latents = kv_a_proj_(input).split_with_sizes({sizes_.key_rank, head_size_}, 2);
    const auto keys = split_heads(kv_b_proj_(kv_a_layernorm_(latents[0])), sizes_.value_size);
    const auto shared = shared_key_(rotate(latents[1].unsqueeze(2)));
    return {at::cat({queries[0], rotate(queries[1])}, 3),
            at::cat({keys[0], shared.expand({-1, -1, heads_, -1})}, 3), keys[1]};
  }

  LatentSizes sizes_;
  nn::Linear q_a_proj_{nullptr};
  RMSNorm q_a_layernorm_{nullptr};
  nn::Linear kv_a_proj_{nullptr};
  RMSNorm kv_a_layernorm_{nullptr};
  nn::Linear kv_b_proj_{nullptr};
  /// Changes nothing. It gives a plan a place for the boundary of the shared key.
  Hooked<torch::nn::IdentityImpl> shared_key_{nullptr};
};

}  // namespace

std::shared_ptr<AttentionImpl> make_attention(const DecoderParts& parts, int64_t layer) {
  if (parts.make_attention) {
    return parts.make_attention(parts, layer);
  }
  return parts.latent ? std::make_shared<LatentAttentionImpl>(parts, layer)
                      : std::make_shared<AttentionImpl>(parts, layer);
}

}  // namespace tessera::models
