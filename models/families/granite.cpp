#include <tessera/models/family.h>

namespace tessera::detail {
namespace {

using namespace models;

/// Llama with four constant factors.
struct GraniteConfig : LlamaConfig {
  double embedding_multiplier = 1;
  double residual_multiplier = 1;
  double attention_multiplier = 1;
  double logits_scaling = 1;
};

void granite_keys(GraniteConfig& config, ConfigKeys& keys) {
  llama_like_keys(config, keys);
  keys("attention_bias", config.attention_bias);
  keys("mlp_bias", config.mlp_bias);
  keys("embedding_multiplier", config.embedding_multiplier);
  keys("residual_multiplier", config.residual_multiplier);
  keys("attention_multiplier", config.attention_multiplier);
  keys("logits_scaling", config.logits_scaling);
}

DecoderParts granite_parts(const GraniteConfig& config) {
  return {.shape = config,
          .attention_scale = config.attention_multiplier,
          .embedding_scale = config.embedding_multiplier,
          .residual_scale = config.residual_multiplier,
          .logit_divisor = config.logits_scaling};
}

/// Granite with a mixture of experts in every layer.
struct GraniteMoeConfig : GraniteConfig {
  RoutingConfig routing;
};

void granitemoe_keys(GraniteMoeConfig& config, ConfigKeys& keys) {
  granite_keys(config, keys);
  routing_keys(config.routing, keys);
}

DecoderParts granitemoe_parts(const GraniteMoeConfig& config) {
  auto parts = granite_parts(config);
  add_mixtures(parts, config.routing, {.inner_width = config.intermediate_size});
  return parts;
}

}  // namespace

KnownFamily granite_family() {
  return KnownFamily(decoder_family("granite", "GraniteForCausalLM", GraniteConfig(), granite_keys,
                                    granite_parts));
}

KnownFamily granitemoe_family() {
  auto family = decoder_family("granitemoe", "GraniteMoeForCausalLM", GraniteMoeConfig(),
                               granitemoe_keys, granitemoe_parts);
  family.names.renamed = {{".mlp.gate.", ".block_sparse_moe.router.layer."},
                          {".mlp.experts.gate_up_proj", ".block_sparse_moe.input_linear.weight"},
                          {".mlp.experts.down_proj", ".block_sparse_moe.output_linear.weight"}};
  return KnownFamily(family);
}

}  // namespace tessera::detail
