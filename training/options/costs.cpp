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
  block_flops = 6 * tokens * (block_weights + tokens * width);
  head_flops = 6 * tokens * table_weights;
  boundary = tokens * width;
  block_activations = tokens * (10 * width + 4 * inner);
  head_activations = 3 * tokens * vocabulary;
}

}  // namespace tessera::detail
