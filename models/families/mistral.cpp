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

}  // namespace

KnownFamily mistral_family() {
  const MistralConfig defaults{{.num_key_value_heads = 8, .max_position_embeddings = 131072}};
  return KnownFamily(
      decoder_family("mistral", "MistralForCausalLM", defaults, mistral_keys, mistral_parts));
}

}  // namespace tessera::detail
