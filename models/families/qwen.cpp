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

}  // namespace tessera::detail
