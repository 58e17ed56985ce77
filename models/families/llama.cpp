#include <tessera/models/families.h>
#include <tessera/models/family.h>

namespace tessera {
namespace {

using namespace models;

constexpr const char* kLlamaClass = "LlamaForCausalLM";

void llama_keys(LlamaConfig& config, ConfigKeys& keys) {
  llama_like_keys(config, keys);
  keys("attention_bias", config.attention_bias);
  keys("mlp_bias", config.mlp_bias);
}

DecoderParts llama_parts(const LlamaConfig& config) {
  return {.shape = config, .exports_only_even_heads = true};
}

}  // namespace

Decoder models::llama(const LlamaConfig& config) {
  return Decoder(kLlamaClass, config, llama_parts(config));
}

ParallelPlan models::llama_plan(const LlamaConfig& config, int64_t degree,
                                const PlanOptions& options) {
  return decoder_plan(llama_parts(config), degree, options);
}

namespace detail {

KnownFamily llama_family() {
  return KnownFamily(decoder_family("llama", kLlamaClass, LlamaConfig(), llama_keys, llama_parts));
}

}  // namespace detail
}  // namespace tessera
