#include <tessera/models/config_keys.h>
#include <tessera/models/rope.h>
#include <tessera/runtime/support/error.h>

namespace tessera::models {

void shape_keys(LlamaConfig& config, ConfigKeys& keys) {
  for (const auto& [key, size] :
       {std::pair("vocab_size", &config.vocab_size), std::pair("hidden_size", &config.hidden_size),
        std::pair("intermediate_size", &config.intermediate_size),
        std::pair("num_hidden_layers", &config.num_hidden_layers),
        std::pair("num_attention_heads", &config.num_attention_heads)}) {
    keys(key, *size);
    TESSERA_CHECK(keys.has(key), "{} is missing.", key);
  }
  // Families have different defaults for these two keys, so they are always written.
  if (!keys.is_reading()) {
    config.num_key_value_heads = config.kv_heads();
    config.head_dim = config.head_size();
  }
  keys.nullable("num_key_value_heads", config.num_key_value_heads);
  keys("head_dim", config.head_dim);
  keys("max_position_embeddings", config.max_position_embeddings);
  keys("rms_norm_eps", config.rms_norm_eps);
  keys("tie_word_embeddings", config.tie_word_embeddings);
  keys("attention_dropout", config.attention_dropout);
  keys.nullable("pad_token_id", config.pad_token_id);
  keys("initializer_range", config.initializer_range);
}

void rope_parameter_keys(RopeConfig& rope, ConfigKeys& keys) {
  if (keys.is_reading()) {
    keys("type", rope.rope_type);
  }
  keys("rope_type", rope.rope_type);
  keys("rope_theta", rope.rope_theta);
  keys("factor", rope.factor);
  keys("original_max_position_embeddings", rope.original_max_position_embeddings);
  keys("low_freq_factor", rope.low_freq_factor);
  keys("high_freq_factor", rope.high_freq_factor);
  keys("beta_fast", rope.beta_fast);
  keys("beta_slow", rope.beta_slow);
  keys("attention_factor", rope.attention_factor);
  keys("mscale", rope.mscale);
  keys("mscale_all_dim", rope.mscale_all_dim);
  keys("truncate", rope.truncate);
  keys("short_factor", rope.short_factor);
  keys("long_factor", rope.long_factor);
  keys("partial_rotary_factor", rope.partial_rotary_factor);
}

void rope_keys(LlamaConfig& config, ConfigKeys& keys) {
  auto& rope = config.rope;
  const auto parameters = [&](ConfigKeys& inner) { rope_parameter_keys(rope, inner); };
  keys("rope_theta", rope.rope_theta);
  keys("partial_rotary_factor", rope.partial_rotary_factor);
  if (keys.is_reading()) {
    keys.nested(keys.has("rope_scaling") ? "rope_scaling" : "rope_parameters", parameters);
    if (rope.rope_type == "yarn" || rope.rope_type == "llama3" || rope.rope_type == "longrope") {
      keys("original_max_position_embeddings", rope.original_max_position_embeddings);
    }
    return;
  }
  if (rope.rope_type == "yarn") {
    // `transformers` works out a null factor in this way, but refuses one that is absent.
    const int64_t longest = config.max_position_embeddings;
    rope.factor = rope.factor.value_or(
        static_cast<double>(longest) /
        static_cast<double>(rope.original_max_position_embeddings.value_or(longest)));
  }
  // Both the old and the new spelling, for either version of `transformers`.
  keys.nested("rope_parameters", parameters);
  keys.erase("rope_scaling");
  keys.erase("original_max_position_embeddings");
  if (rope.rope_type != "default") {
    keys.nested("rope_scaling", parameters);
  }
}

void llama_like_keys(LlamaConfig& config, ConfigKeys& keys) {
  keys("hidden_act", config.hidden_act);
  rope_keys(config, keys);
  refuse_partial_rotation(config.rope);
}

void routing_keys(RoutingConfig& routing, ConfigKeys& keys) {
  keys("num_experts", routing.num_local_experts);
  keys("num_local_experts", routing.num_local_experts);
  keys("num_experts_per_tok", routing.num_experts_per_tok);
  keys("output_router_logits", routing.output_router_logits);
  keys("router_aux_loss_coef", routing.router_aux_loss_coef);
  check_fraction("router_aux_loss_coef", routing.router_aux_loss_coef);
}

void refuse_partial_rotation(const RopeConfig& rope) {
  TESSERA_CHECK(rope.partial_rotary_factor.value_or(1) == 1,
                "partial_rotary_factor is not supported in this family.");
}

void check_size(const char* key, int64_t value, int64_t most, int64_t least) {
  TESSERA_CHECK(value >= least && value <= most, "{} must be between {} and {}, not {}.", key,
                least, most, value);
}

void check_fraction(const char* key, double value) {
  TESSERA_CHECK(value >= 0 && value <= 1, "{} must be between 0 and 1, not {}.", key, value);
}

void check_positive(const char* key, double value) {
  TESSERA_CHECK(value > 0, "{} must be positive, not {}.", key, value);
}

void check_multiple(const char* key, int64_t value, const char* other, int64_t divisor) {
  TESSERA_CHECK(value % divisor == 0, "{} ({}) must be a multiple of {} ({}).", key, value, other,
                divisor);
}

void check_rope(const RopeConfig& rope, int64_t head_size) {
  const std::vector<std::string> kinds{"default", "linear", "dynamic",
                                       "llama3",  "yarn",   "longrope"};
  TESSERA_CHECK(std::ranges::count(kinds, rope.rope_type) > 0, "rope_type \"{}\" is not one of {}.",
                rope.rope_type, fmt::join(kinds, ", "));
  check_positive("rope_theta", rope.rope_theta);
  TESSERA_CHECK(rope.factor || rope.rope_type == "default" || rope.rope_type == "yarn" ||
                    rope.rope_type == "longrope",
                "rope_type \"{}\" needs a factor.", rope.rope_type);
  check_positive("factor", rope.factor.value_or(1));
  check_positive("beta_fast", rope.beta_fast.value_or(1));
  check_positive("beta_slow", rope.beta_slow.value_or(1));
  check_size("original_max_position_embeddings", rope.original_max_position_embeddings.value_or(1));
  TESSERA_CHECK(rope.rope_type != "llama3" ||
                    (rope.low_freq_factor && rope.low_freq_factor < rope.high_freq_factor),
                "rope_type \"llama3\" needs a low_freq_factor and a higher high_freq_factor.");
  check_fraction("partial_rotary_factor", rope.partial_rotary_factor.value_or(1));
  const int64_t channels = rotary_channels(rope, head_size);
  check_size("the number of rotary channels", channels);
  check_multiple("the number of rotary channels", channels, "a pair", 2);
  for (const auto& factors : {rope.short_factor, rope.long_factor}) {
    TESSERA_CHECK(factors.has_value() == (rope.rope_type == "longrope"),
                  "short_factor and long_factor go with rope_type \"longrope\", which needs both.");
    TESSERA_CHECK(
        !factors || (std::ssize(*factors) == channels / 2 && std::ranges::min(*factors) > 0),
        "short_factor and long_factor need {} positive numbers each.", channels / 2);
  }
}

void check_shape(const LlamaConfig& config) {
  check_size("vocab_size", config.vocab_size);
  check_size("pad_token_id", config.pad_token_id.value_or(0), config.vocab_size - 1,
             -config.vocab_size);
  check_size("hidden_size", config.hidden_size);
  check_size("intermediate_size", config.intermediate_size);
  check_size("num_hidden_layers", config.num_hidden_layers, kMostLayers);
  check_size("num_attention_heads", config.num_attention_heads);
  check_size("num_key_value_heads", config.kv_heads());
  check_size("head_dim", config.head_size());
  check_size("max_position_embeddings", config.max_position_embeddings);
  check_multiple("num_attention_heads", config.num_attention_heads, "num_key_value_heads",
                 config.kv_heads());
  check_multiple("head_dim", config.head_size(), "a rotary pair", 2);
  check_fraction("rms_norm_eps", config.rms_norm_eps);
  check_fraction("attention_dropout", config.attention_dropout);
  check_fraction("initializer_range", config.initializer_range);
  check_rope(config.rope, config.head_size());
}

}  // namespace tessera::models
