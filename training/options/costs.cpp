#include <tessera/models/language_model.h>
#include <tessera/training/options/costs.h>

namespace tessera::detail {

Costs::Costs(const models::ModelConfig& config, int64_t length)
    : depth(models::block_count(config)) {
  const auto tokens = static_cast<double>(length);
  const auto& outline = config.outline();
  const auto width = static_cast<double>(outline.width);
  const auto inner = static_cast<double>(outline.inner_width);
  const auto vocabulary = static_cast<double>(outline.vocab_size);
  heads = outline.heads;
  block_weights = outline.block_weights;
  table_weights = vocabulary * width;
  routed_weights = outline.routed_weights;
  // A token passes only the experts that it chooses.
  const double unused = 1 - static_cast<double>(outline.routing.num_experts_per_tok) /
                                static_cast<double>(outline.routing.num_local_experts);
  const auto attention_width = static_cast<double>(outline.attention_width.value_or(outline.width));
  block_flops = 6 * tokens * (block_weights - unused * routed_weights + tokens * attention_width);
  head_flops = 6 * tokens * table_weights;
  boundary = tokens * width;
  block_activations = tokens * (10 * width + 4 * inner);
}

}  // namespace tessera::detail
