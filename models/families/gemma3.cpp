#include <tessera/models/family.h>

namespace tessera::detail {
namespace {

using namespace models;

/// Norms on both sides of each sublayer, and a window with a RoPE of its own on most layers.
struct Gemma3Config : LlamaConfig {
  int64_t query_pre_attn_scalar = 256;
  int64_t sliding_window = 4096;
  int64_t sliding_window_pattern = 6;
  std::optional<std::vector<std::string>> layer_types;
  std::optional<double> final_logit_softcapping;
  RopeConfig window_rope;
};

void gemma3_rope_keys(Gemma3Config& config, ConfigKeys& keys) {
  const auto full = [&](ConfigKeys& inner) { rope_parameter_keys(config.rope, inner); };
  keys("rope_theta", config.rope.rope_theta);
  keys("rope_local_base_freq", config.window_rope.rope_theta);
  keys.nested("rope_parameters", [&](ConfigKeys& kinds) {
    kinds.nested("full_attention", full);
    kinds.nested("sliding_attention",
                 [&](ConfigKeys& inner) { rope_parameter_keys(config.window_rope, inner); });
  });
  keys.erase("rope_scaling");
  if (keys.is_reading() || config.rope.rope_type != "default") {
    keys.nested("rope_scaling", full);
  }
}

void gemma3_keys(Gemma3Config& config, ConfigKeys& keys) {
  keys.refuse_unless("use_bidirectional_attention", false);
  keys("hidden_activation", config.hidden_act);
  keys("attention_bias", config.attention_bias);
  keys("query_pre_attn_scalar", config.query_pre_attn_scalar);
  keys("sliding_window", config.sliding_window);
  keys("sliding_window_pattern", config.sliding_window_pattern);
  keys("layer_types", config.layer_types);
  keys("final_logit_softcapping", config.final_logit_softcapping);
  gemma3_rope_keys(config, keys);
}

DecoderParts gemma3_parts(const Gemma3Config& config) {
  activation_named(config.hidden_act, "hidden_activation");
  check_size("query_pre_attn_scalar", config.query_pre_attn_scalar);
  check_size("sliding_window_pattern", config.sliding_window_pattern);
  refuse_partial_rotation(config.rope);
  refuse_partial_rotation(config.window_rope);
  const auto has_window = [&](int64_t layer) {
    return (layer + 1) % config.sliding_window_pattern != 0;
  };
  return {.shape = config,
          .head_norm = HeadNorm::EachHead,
          .attention_scale = 1 / std::sqrt(config.query_pre_attn_scalar),
          .windows = layer_windows(config, config.sliding_window, config.layer_types, has_window),
          .window_rope = config.window_rope,
          .norms_outputs = true,
          .offsets_gains = true,
          .embedding_scale = std::sqrt(static_cast<double>(config.hidden_size)),
          .logit_cap = config.final_logit_softcapping,
          .exports_only_even_heads = true};
}

}  // namespace

KnownFamily gemma3_family() {
  const Gemma3Config defaults{{.num_key_value_heads = 4,
                               .head_dim = 256,
                               .max_position_embeddings = 131072,
                               .tie_word_embeddings = true,
                               .rope = {.rope_theta = 1e6},
                               .pad_token_id = 0,
                               .hidden_act = "gelu_pytorch_tanh"}};
  return KnownFamily(
      decoder_family("gemma3_text", "Gemma3ForCausalLM", defaults, gemma3_keys, gemma3_parts));
}

}  // namespace tessera::detail
