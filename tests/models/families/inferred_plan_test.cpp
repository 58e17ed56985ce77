#include <tessera/runtime/io/json.h>

#include "support/common.h"
#include "support/training_step.h"

namespace tessera::testing {
namespace {

models::ModelConfig config_to_infer(const std::string& type, int64_t kv_heads) {
  const nlohmann::json json{{"model_type", type},
                            {"vocab_size", 200},
                            {"hidden_size", 64},
                            {"intermediate_size", 160},
                            {"num_hidden_layers", 2},
                            {"num_attention_heads", 8},
                            {"num_key_value_heads", kv_heads},
                            {"head_dim", 8},
                            {"sliding_window", 16},
                            {"max_position_embeddings", 128},
                            {"pad_token_id", nullptr}};
  return detail::parse_config(json.dump(), type);
}

struct StepCost {
  double bytes = 0;
  double weights = 0;
  double peak = 0;
  std::string text;
};

StepCost cost_of_step(const models::ModelConfig& config, int64_t degree, bool sequence_parallel,
                      bool infers) {
  std::string source;
  const auto explanation = explain(degree, [&](const World& world) {
    const auto mesh = ParallelDims{.tp = degree}.build_mesh(world);
    const auto tokens = torch::ones({2, 24}, at::kLong);
    auto model = models::build(config);
    if (const auto tp = ParallelMesh(mesh).tensor(); infers) {
      const auto plan = sequence_parallel
                            ? infer_plan(*model, {tokens}, tp)
                            : infer_plan(*model, {tokens}, tp, {.sequence_parallel = false});
      source = plan.source;
      parallelize_module(*model, tp, plan);
    } else {
      models::parallelize(*model, mesh, {.sequence_parallel = sequence_parallel});
    }
    return TrainingStep{model.ptr(), [model, tokens] {
                          model.ptr()->zero_grad();
                          tessera::cross_entropy(model(tokens), tokens).backward();
                        }};
  });
  StepCost cost{.weights = static_cast<double>(explanation.memory.parameters),
                .peak = static_cast<double>(explanation.memory.peak),
                .text = source + explanation.table()};
  for (const auto& record : explanation.collectives) {
    cost.bytes += static_cast<double>(record.bytes);
  }
  return cost;
}

const std::vector<std::string> kDenseFamilies{"llama", "Motif",       "gpt2", "mistral", "qwen2",
                                              "qwen3", "gemma3_text", "phi3", "olmo2",   "granite"};

}  // namespace

TEST_CASE("an inferred plan costs no more than the hand plan of any dense family") {
  for (const auto& type : kDenseFamilies) {
    // The last has fewer KV heads than ranks.
    for (const auto& [degree, kv_heads, sequence_parallel] :
         {std::tuple(2, 4, true), std::tuple(3, 8, false), std::tuple(4, 2, true)}) {
      const auto config = config_to_infer(type, kv_heads);
      const auto inferred = cost_of_step(config, degree, sequence_parallel, /*infers=*/true);
      const auto by_hand = cost_of_step(config, degree, sequence_parallel, /*infers=*/false);
      INFO(fmt::format("{} on {} ranks\n{}", type, degree, inferred.text));
      CHECK(inferred.bytes <= 1.05 * by_hand.bytes);
      CHECK(inferred.weights <= 1.05 * by_hand.weights);
      CHECK(inferred.peak <= 1.05 * by_hand.peak);
    }
  }
}

TEST_CASE_RANKS("every dense family trains under its inferred plan as in one process", 3) {
  const auto text = Text::random(200, 2, 7);
  for (const auto& type : kDenseFamilies) {
    auto [model, reference] = twin_models(config_to_infer(type, type == "Motif" ? 4 : 2));
    model->eval();
    reference->eval();
    // The plan does not depend on the example's size, even where that differs by rank.
    const auto example = torch::ones({1 + world.rank(), 4 + world.rank()}, at::kLong);
    const auto plan = infer_plan(*model, {example}, line_mesh(world));
    INFO(plan.source);
    parallelize_module(*model, line_mesh(world), plan);
    assert_close(backpropagate(*model, text), backpropagate(*reference, text), kReordered);
    assert_grads_close(*model, *reference, kReordered);
  }
}

}  // namespace tessera::testing
