#include <tessera/models/language_model.h>
#include <tessera/training/options/costs.h>

namespace tessera::detail {

Costs::Costs(const models::ModelConfig& config, int64_t length)
    : depth(models::block_count(config)) {
  const auto tokens = static_cast<double>(length);
  double width = 0;
  double inner = 0;
  double vocabulary = 0;
  std::visit(
      [&](const auto& known) {
        vocabulary = static_cast<double>(known.vocab_size);
        if constexpr (requires { known.n_embd; }) {
          width = static_cast<double>(known.n_embd);
          inner = static_cast<double>(known.n_inner.value_or(4 * known.n_embd));
          block_weights = width * (4 * width + 2 * inner);
          heads = known.n_head;
        } else {
          width = static_cast<double>(known.hidden_size);
          inner = static_cast<double>(known.intermediate_size);
          heads = known.num_attention_heads;
          const int64_t channels = known.head_size() * (heads + known.kv_heads());
          block_weights = width * (2 * static_cast<double>(channels) + 3 * inner);
        }
      },
      config);
  table_weights = vocabulary * width;
  block_flops = 6 * tokens * (block_weights + tokens * width);
  head_flops = 6 * tokens * table_weights;
  boundary = tokens * width;
  block_activations = tokens * (10 * width + 4 * inner);
  head_activations = 3 * tokens * vocabulary;
}

}  // namespace tessera::detail
