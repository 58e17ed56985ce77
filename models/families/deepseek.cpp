#include <tessera/models/family.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

using namespace models;

/// Latent attention, and after some dense layers a mixture with a shared expert.
struct DeepseekConfig : LlamaConfig {
  LatentSizes latent;
  MixtureOptions routing{.inner_width = 2048,
                         .experts = 256,
                         .experts_per_token = 8,
                         .scale = 2.5,
                         .uses_sigmoids = true,
                         .groups = 8,
                         .groups_per_token = 4};
  int64_t qk_rope_head_dim = 64;
  int64_t n_shared_experts = 1;
  int64_t first_k_dense_replace = 3;
};

void deepseek_keys(DeepseekConfig& config, ConfigKeys& keys) {
  llama_like_keys(config, keys);
  keys("attention_bias", config.attention_bias);
  keys.nullable("q_lora_rank", config.latent.query_rank);
  keys("kv_lora_rank", config.latent.key_rank);
  keys("qk_nope_head_dim", config.latent.plain_size);
  keys("qk_rope_head_dim", config.qk_rope_head_dim);
  keys("v_head_dim", config.latent.value_size);
  keys("rope_interleave", config.latent.pairs_neighbours);
  // As in `transformers`, the size of a head is what RoPE sees of it.
  config.head_dim = config.qk_rope_head_dim;
  keys("moe_intermediate_size", config.routing.inner_width);
  keys("n_routed_experts", config.routing.experts);
  keys("num_local_experts", config.routing.experts);
  keys.erase("num_local_experts");
  keys("num_experts_per_tok", config.routing.experts_per_token);
  keys("norm_topk_prob", config.routing.rescales);
  keys("routed_scaling_factor", config.routing.scale);
  keys("n_group", config.routing.groups);
  keys("topk_group", config.routing.groups_per_token);
  keys("n_shared_experts", config.n_shared_experts);
  keys("first_k_dense_replace", config.first_k_dense_replace);
  keys.refuse_unless("scoring_func", std::string("sigmoid"));
  keys.refuse_unless("topk_method", std::string("noaux_tc"));
  keys.refuse_unless("moe_layer_freq", int64_t{1});
}

DecoderParts deepseek_parts(const DeepseekConfig& config) {
  const auto& latent = config.latent;
  check_size("q_lora_rank", latent.query_rank.value_or(1));
  check_size("kv_lora_rank", latent.key_rank);
  check_size("qk_nope_head_dim", latent.plain_size);
  check_size("v_head_dim", latent.value_size);
  check_size("n_shared_experts", config.n_shared_experts, 1 << 16);
  check_size("moe_intermediate_size", config.routing.inner_width);
  TESSERA_CHECK(config.kv_heads() == config.num_attention_heads,
                "num_key_value_heads ({}) must equal num_attention_heads ({}) in latent attention.",
                config.kv_heads(), config.num_attention_heads);
  const auto& rope = config.rope;
  const double stretch = rope.rope_type == "default" ? 1 : std::max(rope.factor.value_or(1), 1.0);
  const double gain = 1 + 0.1 * rope.mscale_all_dim.value_or(0) * std::log(stretch);
  DecoderParts parts{
      .shape = config,
      .attention_scale = gain * gain / std::sqrt(latent.plain_size + config.qk_rope_head_dim),
      .latent = latent};
  auto routing = config.routing;
  routing.shared_width = config.n_shared_experts * routing.inner_width;
  add_mixtures(parts, routing,
               [&](int64_t layer) { return layer >= config.first_k_dense_replace; });
  return parts;
}

}  // namespace

KnownFamily deepseek_family() {
  const DeepseekConfig defaults{{.max_position_embeddings = 4096}};
  auto family = decoder_family("deepseek_v3", "DeepseekV3ForCausalLM", defaults, deepseek_keys,
                               deepseek_parts);
  family.names.expert_layers = {"gate_proj", "up_proj", "down_proj"};
  family.names.may_have_spare_block = true;
  return KnownFamily(family);
}

}  // namespace tessera::detail
