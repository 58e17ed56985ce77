#include <tessera/models/family.h>

namespace tessera::detail {
namespace {

using namespace models;

/// Norms the output of each sublayer in place of its input, and all heads of Q and K together.
struct Olmo2Config : LlamaConfig {};

void olmo2_keys(Olmo2Config& config, ConfigKeys& keys) {
  llama_like_keys(config, keys);
  keys("attention_bias", config.attention_bias);
}

DecoderParts olmo2_parts(const Olmo2Config& config) {
  return {.shape = config,
          .head_norm = HeadNorm::AllHeads,
          .norms_inputs = false,
          .norms_outputs = true};
}

}  // namespace

KnownFamily olmo2_family() {
  const Olmo2Config defaults{{.rms_norm_eps = 1e-5, .pad_token_id = 1}};
  return KnownFamily(
      decoder_family("olmo2", "Olmo2ForCausalLM", defaults, olmo2_keys, olmo2_parts));
}

}  // namespace tessera::detail
