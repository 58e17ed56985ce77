#include <tessera/models/family.h>

namespace tessera::detail {
namespace {

using namespace models;

/// Llama with fused projections, a partial rotation and LongRoPE.
struct Phi3Config : LlamaConfig {
  int64_t original_max_position_embeddings = 4096;
  std::optional<int64_t> sliding_window;
  double resid_pdrop = 0;
};

void phi3_keys(Phi3Config& config, ConfigKeys& keys) {
  keys("hidden_act", config.hidden_act);
  rope_keys(config, keys);
  keys("original_max_position_embeddings", config.original_max_position_embeddings);
  keys.nullable("sliding_window", config.sliding_window);
  keys("resid_pdrop", config.resid_pdrop);
  // Early files of this family have other names for LongRoPE.
  if (auto& rope = config.rope;
      rope.rope_type == "su" || rope.rope_type == "yarn" || rope.rope_type == "longrope") {
    rope.rope_type = "longrope";
    rope.original_max_position_embeddings = config.original_max_position_embeddings;
  }
}

DecoderParts phi3_parts(const Phi3Config& config) {
  return {.shape = config,
          .fuses_projections = true,
          .windows = layer_windows(config, config.sliding_window, std::nullopt,
                                   [](int64_t /*layer*/) { return true; }),
          .residual_dropout = config.resid_pdrop};
}

}  // namespace

KnownFamily phi3_family() {
  const Phi3Config defaults{
      {.max_position_embeddings = 4096, .rms_norm_eps = 1e-5, .pad_token_id = 32000}};
  return KnownFamily(decoder_family("phi3", "Phi3ForCausalLM", defaults, phi3_keys, phi3_parts));
}

}  // namespace tessera::detail
