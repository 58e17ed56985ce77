#pragma once

#include <any>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace tessera::detail {
struct KnownFamily;
}

// Members are named as the keys of Hugging Face's config.json are.
namespace tessera::models {

struct RopeConfig {
  /// "default", "linear", "dynamic", "llama3", "yarn" or "longrope".
  std::string rope_type = "default";
  double rope_theta = 10000;
  std::optional<double> factor;
  std::optional<int64_t> original_max_position_embeddings;
  std::optional<double> low_freq_factor;
  std::optional<double> high_freq_factor;
  std::optional<double> beta_fast;
  std::optional<double> beta_slow;
  std::optional<double> attention_factor;
  std::optional<double> mscale;
  std::optional<double> mscale_all_dim;
  std::optional<bool> truncate;
  std::optional<std::vector<double>> short_factor;
  std::optional<std::vector<double>> long_factor;
  /// The share of each head's channels that are rotated.
  std::optional<double> partial_rotary_factor;
};

/// The defaults make a tiny model over bytes.
struct LlamaConfig {
  int64_t kv_heads() const { return num_key_value_heads.value_or(num_attention_heads); }
  int64_t head_size() const { return head_dim.value_or(hidden_size / num_attention_heads); }

  int64_t vocab_size = 256;
  int64_t hidden_size = 96;
  int64_t intermediate_size = 256;
  int64_t num_hidden_layers = 2;
  int64_t num_attention_heads = 4;
  std::optional<int64_t> num_key_value_heads;
  std::optional<int64_t> head_dim;
  int64_t max_position_embeddings = 2048;
  double rms_norm_eps = 1e-6;
  bool tie_word_embeddings = false;
  bool attention_bias = false;
  bool mlp_bias = false;
  double attention_dropout = 0;
  double initializer_range = 0.02;
  RopeConfig rope;
  /// Looking this token up gives its embedding no gradient. A negative one counts from the end.
  std::optional<int64_t> pad_token_id;
  std::string hidden_act = "silu";
};

struct MotifConfig : LlamaConfig {
  double attn_rms_norm_eps = 1e-5;
};

struct Gpt2Config {
  int64_t vocab_size = 50257;
  int64_t n_embd = 768;
  int64_t n_layer = 12;
  int64_t n_head = 12;
  /// Zero removes the position table.
  int64_t n_positions = 1024;
  std::optional<int64_t> n_inner;
  double layer_norm_epsilon = 1e-5;
  std::string activation_function = "gelu_new";
  double resid_pdrop = 0.1;
  double embd_pdrop = 0.1;
  double attn_pdrop = 0.1;
  bool scale_attn_weights = true;
  bool scale_attn_by_inverse_layer_idx = false;
  /// The share of each head's channels that are rotated. `transformers` has no such option.
  double rotary_emb_fraction = 0;
  bool tie_word_embeddings = true;
  double initializer_range = 0.02;
};

/// The keys that most families with mixtures of experts share.
struct RoutingConfig {
  int64_t num_local_experts = 8;
  int64_t num_experts_per_tok = 2;
  bool output_router_logits = false;
  double router_aux_loss_coef = 0.001;
};

/// What code outside a family knows of a model before it is built: enough to split it into stages,
/// and to estimate its costs.
struct ModelOutline {
  int64_t vocab_size = 0;
  int64_t width = 0;
  int64_t heads = 1;
  /// The width inside a block's MLP.
  int64_t inner_width = 0;
  int64_t blocks = 0;
  /// The dotted name of the list of blocks.
  std::string blocks_name;
  /// The count of weights in the matrices of the average block.
  double block_weights = 0;
  bool has_tied_head = false;
  /// Set if the model cannot take longer sequences, as with a table of positions.
  std::optional<int64_t> longest_sequence;
  /// Set if RoPE changes its frequencies above this length, as LongRoPE does. Keys that were cached
  /// for a shorter sequence are then stale.
  std::optional<int64_t> longest_short_sequence;
  /// Why `transformers` could not load an export of this model. Empty if it could.
  std::string export_obstacle;
  /// The channels of all heads that a query and a key, or a weight and a value, are multiplied in.
  /// By default the width.
  std::optional<int64_t> attention_width;

  /// The blocks that have a mixture of experts, and how many experts each has.
  int64_t mixtures = 0;
  RoutingConfig routing{
      .num_local_experts = 1, .num_experts_per_tok = 1, .router_aux_loss_coef = 0};
  /// The part of `block_weights` that is in routed experts.
  double routed_weights = 0;
};

/// The config of any registered family. Making one checks its values.
class ModelConfig {
 public:
  ModelConfig() : ModelConfig(LlamaConfig()) {}
  template <typename Config>
    requires requires(Config config) { config.vocab_size; }
  ModelConfig(Config config) : ModelConfig(std::any(std::move(config)), Erased()) {}

  /// Null unless the config is of just this type.
  template <typename Config>
  const Config* as() const {
    return std::any_cast<Config>(&values_);
  }
  const ModelOutline& outline() const { return outline_; }

 private:
  friend struct detail::KnownFamily;
  struct Erased {};
  ModelConfig(std::any values, Erased /*unused*/);

  std::any values_;
  const detail::KnownFamily* family_;
  ModelOutline outline_;
};

/// The dotted name of a block, at which a pipeline may be split.
std::string block_name(const ModelConfig& config, int64_t index);
int64_t block_count(const ModelConfig& config);

/// From a Hugging Face folder, a config.json of version 4 or 5, or the name of a preset: "tiny",
/// "small", "medium", "llama3-1b", "llama3-8b", "llama3-70b", "llama3-405b", "mixtral-8x7b" or
/// "deepseek-v3". A folder of such a name hides the preset, but not "preset:tiny".
ModelConfig read_config(const std::filesystem::path& source);

/// The text of a config.json. Keys that we do not use are kept from `original`, if it is given.
std::string config_json(const ModelConfig& config, const std::filesystem::path& original = {});

}  // namespace tessera::models

namespace tessera::detail {

/// Whether `source` names a preset. A folder of that name wins only if it has a config.json, so a
/// run may save its outputs in one.
bool is_preset(const std::filesystem::path& source);

/// Whether `source` is a folder, whose weights `load` reads.
bool has_weights(const std::filesystem::path& source);

/// The config in the text of a config.json. Errors start with `source`.
models::ModelConfig parse_config(std::string_view text, std::string_view source);

}  // namespace tessera::detail
