#include <tessera/models/family.h>

namespace tessera::detail {
namespace {

using namespace models;

/// Llama, with windows on the later layers if they are turned on.
struct QwenConfig : LlamaConfig {
  bool use_sliding_window = false;
  std::optional<int64_t> sliding_window = 4096;
  int64_t max_window_layers = 28;
  std::optional<std::vector<std::string>> layer_types;
};

struct Qwen2Config : QwenConfig {};
struct Qwen3Config : QwenConfig {};

void qwen_keys(QwenConfig& config, ConfigKeys& keys) {
  llama_like_keys(config, keys);
  keys("use_sliding_window", config.use_sliding_window);
  keys.nullable("sliding_window", config.sliding_window);
  keys("max_window_layers", config.max_window_layers);
  keys("layer_types", config.layer_types);
}

DecoderParts qwen_parts(const QwenConfig& config) {
  const auto window = config.use_sliding_window ? config.sliding_window : std::nullopt;
  return {.shape = config,
          .windows = layer_windows(config, window, config.layer_types, [&](int64_t layer) {
            return layer >= config.max_window_layers;
          })};
}

void qwen2_keys(Qwen2Config& config, ConfigKeys& keys) {
  qwen_keys(config, keys);
}

/// Queries, keys and values have a bias, and nothing else does.
DecoderParts qwen2_parts(const Qwen2Config& config) {
  auto parts = qwen_parts(config);
  parts.shape.attention_bias = true;
  parts.has_output_bias = false;
  return parts;
}

void qwen3_keys(Qwen3Config& config, ConfigKeys& keys) {
  qwen_keys(config, keys);
  keys("attention_bias", config.attention_bias);
}

DecoderParts qwen3_parts(const Qwen3Config& config) {
  auto parts = qwen_parts(config);
  parts.head_norm = HeadNorm::EachHead;
  return parts;
}

/// Qwen3 with mixtures of experts, and with any window in all layers.
struct Qwen3MoeConfig : Qwen3Config {
  RoutingConfig routing{.num_local_experts = 128, .num_experts_per_tok = 8};
  int64_t moe_intermediate_size = 768;
  bool norm_topk_prob = false;
  int64_t decoder_sparse_step = 1;
  std::optional<std::vector<int64_t>> mlp_only_layers;
};

void qwen3_moe_keys(Qwen3MoeConfig& config, ConfigKeys& keys) {
  llama_like_keys(config, keys);
  keys("attention_bias", config.attention_bias);
  keys("use_sliding_window", config.use_sliding_window);
  keys.nullable("sliding_window", config.sliding_window);
  routing_keys(config.routing, keys);
  keys("moe_intermediate_size", config.moe_intermediate_size);
  keys("norm_topk_prob", config.norm_topk_prob);
  keys("decoder_sparse_step", config.decoder_sparse_step);
  keys("mlp_only_layers", config.mlp_only_layers);
}

DecoderParts qwen3_moe_parts(const Qwen3MoeConfig& config) {
  check_size("decoder_sparse_step", config.decoder_sparse_step);
  const auto dense = config.mlp_only_layers.value_or(std::vector<int64_t>());
  auto parts = qwen3_parts(config);
  add_mixtures(parts, config.routing,
               {.inner_width = config.moe_intermediate_size, .rescales = config.norm_topk_prob},
               [&](int64_t layer) {
                 return (layer + 1) % config.decoder_sparse_step == 0 &&
                        std::ranges::count(dense, layer) == 0;
               });
  return parts;
}

}  // namespace

KnownFamily qwen2_family() {
  const Qwen2Config defaults{{{.num_key_value_heads = 32, .max_position_embeddings = 32768}}};
  return KnownFamily(
      decoder_family("qwen2", "Qwen2ForCausalLM", defaults, qwen2_keys, qwen2_parts));
}

KnownFamily qwen3_family() {
  const Qwen3Config defaults{
      {{.num_key_value_heads = 32, .head_dim = 128, .max_position_embeddings = 32768}}};
  return KnownFamily(
      decoder_family("qwen3", "Qwen3ForCausalLM", defaults, qwen3_keys, qwen3_parts));
}

KnownFamily qwen3_moe_family() {
  Qwen3MoeConfig defaults{{{{.num_key_value_heads = 4, .max_position_embeddings = 32768}}}};
  defaults.max_window_layers = 0;
  auto family =
      decoder_family("qwen3_moe", "Qwen3MoeForCausalLM", defaults, qwen3_moe_keys, qwen3_moe_parts);
  family.names.expert_layers = {"gate_proj", "up_proj", "down_proj"};
  return KnownFamily(family);
}

}  // namespace tessera::detail
