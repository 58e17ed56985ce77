#include <tessera/runtime/io/json.h>

#include "support/common.h"
#include "support/training_step.h"

namespace tessera::testing {
namespace {

/// Odd sizes, and each family's own features turned on. tests/parity compares them with
/// `transformers`.
std::vector<models::ModelConfig> configs_of_all_families() {
  std::vector<models::ModelConfig> configs;
  for (
      const char* own :
      {R"({"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2}})",
       R"({"model_type": "Motif", "num_attention_heads": 8, "num_key_value_heads": 4})",
       R"({"model_type": "gpt2", "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0})",
       R"({"model_type": "mistral", "sliding_window": 3, "num_key_value_heads": 1})",
       R"({"model_type": "qwen2", "use_sliding_window": true, "sliding_window": 3, "max_window_layers": 1})",
       R"({"model_type": "qwen3", "hidden_act": "relu2"})",
       R"({"model_type": "gemma3_text", "sliding_window": 3, "sliding_window_pattern": 2, "final_logit_softcapping": 2})",
       R"({"model_type": "phi3", "original_max_position_embeddings": 6, "partial_rotary_factor": 0.5,
               "rope_scaling": {"type": "longrope", "short_factor": [1.5], "long_factor": [9]}})",
       R"({"model_type": "olmo2"})",
       R"({"model_type": "granite", "residual_multiplier": 0.5, "logits_scaling": 2})",
       R"({"model_type": "mixtral", "num_local_experts": 5, "sliding_window": 3})",
       R"({"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 7, "mlp_only_layers": [0]})",
       R"({"model_type": "granitemoe", "num_local_experts": 1, "num_experts_per_tok": 1})",
       R"({"model_type": "deepseek_v3", "num_key_value_heads": 6, "q_lora_rank": 5, "kv_lora_rank": 7, "qk_nope_head_dim": 3,
           "qk_rope_head_dim": 4, "v_head_dim": 5, "n_routed_experts": 6, "n_group": 3, "topk_group": 2,
           "num_experts_per_tok": 3, "moe_intermediate_size": 5, "first_k_dense_replace": 1})"}) {
    auto json =
        nlohmann::json::parse(R"({"vocab_size": 37, "hidden_size": 18, "intermediate_size": 11,
        "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 4,
        "max_position_embeddings": 32, "pad_token_id": null, "initializer_range": 0.3})");
    json.update(nlohmann::json::parse(own));
    configs.push_back(detail::parse_config(json.dump(), own));
  }
  return configs;
}

/// Each token from a whole pass over the earlier ones.
models::TokenIds greedy_without_cache(models::LanguageModelImpl& model, models::TokenIds tokens,
                                      int64_t count) {
  const at::NoGradGuard no_grad;
  for (int64_t step = 0; step < count; ++step) {
    tokens.push_back(
        model.forward(torch::tensor(tokens).unsqueeze(0))[0][-1].argmax().item<int64_t>());
  }
  return {tokens.end() - count, tokens.end()};
}

}  // namespace

TEST_SUITE("families, on any device") {
  TEST_CASE_RANKS("every family trains packed rows and generates as one process does", 2) {
    const auto text = Text::random(37, 3, 9);
    const auto documents = torch::tensor({0, 0, 1, 1, 1, 1, 1, 1, 1}).repeat({3, 1});
    const std::vector<models::TokenIds> prompts{{5, 6, 7, 8}, {9}, {3, 1}};
    for (const auto& config : configs_of_all_families()) {
      for (const auto& dims :
           {ParallelDims{.tp = 2}, ParallelDims{.dp_shard = 2}, ParallelDims{.cp = 2, .ep = 2}}) {
        auto [model, reference] = twin_models(config);
        INFO(model->name(), " on ", describe(dims));
        CHECK(models::config_json(detail::parse_config(models::config_json(config), "")) ==
              models::config_json(config));
        const auto mesh = dims.build_mesh(world);
        models::parallelize(*model, mesh);
        const auto rows = ParallelMesh(mesh).batch();
        const CollectiveRecorder recorder;
        const auto logits = model(shard_batch(text.tokens, rows), at::Tensor(), at::Tensor(),
                                  shard_batch(documents, rows));
        backward_from(logits / 37);
        CHECK_MESSAGE(recorder.fallbacks().empty(), recorder.to_string());
        const auto apart =
            at::cat({reference(text.tokens.slice(1, 0, 2)), reference(text.tokens.slice(1, 2))}, 1);
        backward_from(apart / 37);
        assert_close(logits, apart, kReordered);
        assert_grads_close(*model, *reference, kReordered);

        const auto generated = models::generate(*model, prompts, {.max_tokens = 6});
        for (size_t row = 0; row < prompts.size(); ++row) {
          CHECK(generated[row] == greedy_without_cache(*reference, prompts[row], 6));
        }
      }
    }
  }

  TEST_CASE_RANKS("generation stops, streams and samples alike on every mesh", 2) {
    const auto load = [&](const PipelineLayout& layout) {
      manual_seed(2);
      return models::load("tiny", world, {layout}, {.sequence_parallel = false});
    };
    auto staged = load({.meshes = {{}, {}}, .split_points = {"model.layers.1"}});
    auto sharded = load({.meshes = {{.tp = 2}}});
    const std::vector<models::TokenIds> prompts{{5, 6, 7}, {9}};
    models::GenerateOptions options{
        .max_tokens = 12, .temperature = 0.7, .top_k = 50, .top_p = 0.9, .seed = 4};
    const auto sampled = models::generate(staged, prompts, options);
    CHECK(models::generate(sharded, prompts, options) == sampled);

    options.end_tokens = {sampled[1][3]};
    std::vector<models::TokenIds> streamed(2);
    options.on_token = [&](size_t row, int64_t token) { streamed[row].push_back(token); };
    CHECK(models::generate(staged, prompts, options) == streamed);
    CHECK(streamed[1].size() <= 4);
    CHECK(streamed[1].back() == sampled[1][3]);
    CHECK(models::generate(staged, prompts, {.max_tokens = 12, .temperature = 0.7, .seed = 5}) !=
          sampled);
    CHECK(models::generate(staged, prompts, {.max_tokens = 5, .temperature = 9, .top_k = 1}) ==
          models::generate(staged, prompts, {.max_tokens = 5}));

    // Two a block, one for the embedding, and the gather of the logits.
    CollectiveRecorder recorder;
    models::generate(*sharded.model, prompts,
                     {.max_tokens = 3, .on_token = [&](size_t row, int64_t) {
                        if (row == 0) {
                          CHECK(recorder.count(Collective::AllReduce) == 2 * 2 + 1);
                          CHECK(recorder.collectives().size() == 2 * 2 + 2);
                        }
                        recorder.clear();
                      }});
  }

  TEST_CASE_RANKS("adapters train as in one process, and add no collective to a block", 2) {
    const auto text = Text::random(37, 4, 6);
    for (const auto& dims : all_dims(world)) {
      for (const auto recompute : {models::RecomputeMode::None, models::RecomputeMode::Block}) {
        INFO(describe(dims));
        auto [model, reference] = twins([] {
          auto made = models::llama(tiny_llama());
          add_lora(*made, {"layers"}, {.rank = 3});
          for (const auto& adapter : adapters_of(*made)) {
            adapter.b.detach().normal_(0, 0.1);
          }
          return made;
        });
        auto merged = twins([] { return models::llama(tiny_llama()); }).first;
        for (const auto& adapter : adapters_of(*reference)) {
          merged->named_parameters()[adapter.name + ".weight"].detach().add_(
              adapter.b.mm(adapter.a).detach() * 2);
        }
        const auto mesh = dims.build_mesh(world);
        models::parallelize(*model, mesh, {.sequence_parallel = false, .recompute = recompute});
        const CollectiveRecorder recorder;
        assert_close(backpropagate(*model, text.split_over(mesh)), loss_of(*merged, text));
        backpropagate(*reference, text);
        assert_grads_close(*model, *reference, kReordered);
        CHECK_FALSE(model->named_parameters()["lm_head.weight"].grad().defined());
        if (dims.tp > 1 && recompute == models::RecomputeMode::None) {
          INFO(recorder.to_string());
          CHECK(count_in(recorder, Collective::AllReduce, "model.layers.1") == 4);
          CHECK(count_in(recorder, Collective::AllGather, "model.layers.1") == 0);
        }
      }
    }
  }
}

TEST_CASE("a config with no family, and adapters that cannot work, are errors that say so") {
  struct Unregistered : models::LlamaConfig {};
  assert_throws([] { models::build(Unregistered()); }, {"Unregistered", "register_family"});
  auto model = models::llama(tiny_llama());
  assert_throws([&] { add_lora(*model, {"q_proj", "query"}); }, {"\"query\" matches no Linear"});
  assert_throws([&] { freeze(*model, {"layers.7"}); }, {"\"layers.7\" matches no parameter"});
  CHECK(model->parameters()[0].requires_grad());

  torch::nn::Module mixed;
  const nn::Linear hooked = mixed.register_module("hooked", nn::Linear(2, 2));
  torch::nn::Linear stock = mixed.register_module("stock", torch::nn::Linear(2, 2));
  add_lora(mixed, {"hooked", "stock"});
  assert_throws([&] { stock(hooked(torch::ones({2}))).sum().backward(); },
                {"stock has never run", "tessera::nn::Linear"});
}

}  // namespace tessera::testing
