#include <tessera/models/family.h>

namespace tessera::detail {
namespace {

using namespace models;

/// Llama with one window for all layers.
struct MistralConfig : LlamaConfig {
  std::optional<int64_t> sliding_window = 4096;
  std::optional<std::vector<std::string>> layer_types;
};

void mistral_keys(MistralConfig& config, ConfigKeys& keys) {
  llama_like_keys(config, keys);
  keys.nullable("sliding_window", config.sliding_window);
  keys("layer_types", config.layer_types);
}

DecoderParts mistral_parts(const MistralConfig& config) {
  return {.shape = config,
          .windows = layer_windows(config, config.sliding_window, config.layer_types,
                                   [](int64_t /*layer*/) { return true; })};
}

/// Mistral with a mixture of experts in every layer.
struct MixtralConfig : MistralConfig {
  RoutingConfig routing;
  double router_jitter_noise = 0;
};

void mixtral_keys(MixtralConfig& config, ConfigKeys& keys) {
  llama_like_keys(config, keys);
  keys.nullable("sliding_window", config.sliding_window);
  routing_keys(config.routing, keys);
  keys("router_jitter_noise", config.router_jitter_noise);
}

DecoderParts mixtral_parts(const MixtralConfig& config) {
  auto parts = mistral_parts(config);
  add_mixtures(parts, config.routing,
               {.inner_width = config.intermediate_size, .jitter = config.router_jitter_noise});
  return parts;
}

}  // namespace

KnownFamily mistral_family() {
  const MistralConfig defaults{{.num_key_value_heads = 8, .max_position_embeddings = 131072}};
  return KnownFamily(
      decoder_family("mistral", "MistralForCausalLM", defaults, mistral_keys, mistral_parts));
}

KnownFamily mixtral_family() {
  const MixtralConfig defaults{{{.num_key_value_heads = 8,
                                 .max_position_embeddings = 131072,
                                 .rms_norm_eps = 1e-5,
                                 .rope = {.rope_theta = 1e6}},
                                /*sliding_window=*/std::nullopt}};
  auto family =
      decoder_family("mixtral", "MixtralForCausalLM", defaults, mixtral_keys, mixtral_parts);
  family.names.renamed = {{".mlp.", ".block_sparse_moe."}};
  family.names.expert_layers = {"w1", "w3", "w2"};
  return KnownFamily(family);
}

}  // namespace tessera::detail
