#include <tessera/models/config.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

using models::Gpt2Config;
using models::LlamaConfig;
using models::MotifConfig;
using models::RopeConfig;

/// Far beyond any model, and small enough that a product of two does not overflow.
constexpr int64_t kLargestSize = int64_t{1} << 28;
constexpr int64_t kMostLayers = 10'000;

void check_size(const char* key, int64_t value, int64_t most = kLargestSize, int64_t least = 1) {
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

void check(const RopeConfig& rope) {
  const std::vector<std::string> kinds{"default", "linear", "dynamic", "llama3", "yarn"};
  TESSERA_CHECK(std::ranges::count(kinds, rope.rope_type) > 0, "rope_type \"{}\" is not one of {}.",
                rope.rope_type, fmt::join(kinds, ", "));
  check_positive("rope_theta", rope.rope_theta);
  TESSERA_CHECK(rope.factor || rope.rope_type == "default" || rope.rope_type == "yarn",
                "rope_type \"{}\" needs a factor.", rope.rope_type);
  check_positive("factor", rope.factor.value_or(1));
  check_positive("beta_fast", rope.beta_fast.value_or(1));
  check_positive("beta_slow", rope.beta_slow.value_or(1));
  check_size("original_max_position_embeddings", rope.original_max_position_embeddings.value_or(1));
  TESSERA_CHECK(rope.rope_type != "llama3" ||
                    (rope.low_freq_factor && rope.low_freq_factor < rope.high_freq_factor),
                "rope_type \"llama3\" needs a low_freq_factor and a higher high_freq_factor.");
}

void check(const LlamaConfig& config) {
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
  check(config.rope);
}

void check(const MotifConfig& config) {
  check(static_cast<const LlamaConfig&>(config));
  check_multiple("num_key_value_heads", config.kv_heads(), "a differential pair", 2);
  check_fraction("attn_rms_norm_eps", config.attn_rms_norm_eps);
}

void check(const Gpt2Config& config) {
  check_size("vocab_size", config.vocab_size);
  check_size("n_embd", config.n_embd);
  check_size("n_layer", config.n_layer, kMostLayers);
  check_size("n_head", config.n_head);
  check_size("n_positions", config.n_positions, kLargestSize, 0);
  check_size("n_inner", config.n_inner.value_or(1));
  check_multiple("n_embd", config.n_embd, "n_head", config.n_head);
  check_fraction("layer_norm_epsilon", config.layer_norm_epsilon);
  check_fraction("resid_pdrop", config.resid_pdrop);
  check_fraction("embd_pdrop", config.embd_pdrop);
  check_fraction("attn_pdrop", config.attn_pdrop);
  check_fraction("rotary_emb_fraction", config.rotary_emb_fraction);
  check_fraction("initializer_range", config.initializer_range);
  const int64_t head_size = config.n_embd / config.n_head;
  check_multiple("the number of rotary channels",
                 static_cast<int64_t>(config.rotary_emb_fraction * static_cast<double>(head_size)),
                 "a pair", 2);
  const std::vector<std::string> known{"gelu_new", "gelu_pytorch_tanh", "gelu", "relu"};
  TESSERA_CHECK(std::ranges::count(known, config.activation_function) > 0,
                "activation_function \"{}\" is not one of {}.", config.activation_function,
                fmt::join(known, ", "));
}

}  // namespace

void validate(const models::ModelConfig& config) {
  std::visit([](const auto& known) { check(known); }, config);
}

}  // namespace tessera::detail
