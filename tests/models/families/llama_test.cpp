#include "support/common.h"
#include "support/training_step.h"

namespace tessera::testing {
namespace {

/// A step under the model's own plan needs no fallback and no unplanned move.
void check_llama_step(const models::LlamaConfig& config, const DeviceMesh& mesh,
                      bool sequence_parallel, int64_t batch, int64_t length) {
  INFO("sequence parallel: ", sequence_parallel);
  auto [model, reference] = twin_models(config);
  models::parallelize(*model, mesh, {.sequence_parallel = sequence_parallel});
  const auto text = Text::random(config.vocab_size, batch, length);
  const auto expected = backpropagate(*reference, text);
  const CollectiveRecorder recorder;
  {
    const StrictMode strict;
    assert_close(backpropagate(*model, text.split_over(mesh)), expected);
  }
  CHECK(recorder.fallbacks().empty());
  assert_grads_close(*model, *reference, kReordered);
}

/// The all-reduces, all-gathers and reduce-scatters of one module.
std::string traffic_of(const CollectiveRecorder& recorder, std::string_view module) {
  return fmt::format("{} all-reduces, {} all-gathers, {} reduce-scatters",
                     count_in(recorder, Collective::AllReduce, module),
                     count_in(recorder, Collective::AllGather, module),
                     count_in(recorder, Collective::ReduceScatter, module));
}

}  // namespace

TEST_SUITE("Llama, on any device") {
  TEST_CASE_RANKS("a Llama block needs the collectives of Megatron and no others", 2, 4) {
    const auto mesh = ParallelDims{.tp = world.size()}.build_mesh(world);
    for (const bool sequence_parallel : {false, true}) {
      auto config = tiny_llama();
      config.num_key_value_heads = sequence_parallel ? 2 : 4;
      auto model = models::llama(config);
      models::parallelize(*model, mesh, {.sequence_parallel = sequence_parallel});
      const auto text = Text::random(config.vocab_size, 2, 8);
      CollectiveRecorder recorder;
      const auto check_blocks = [&] {
        INFO(recorder.to_string());
        for (const char* block : {"model.layers.0", "model.layers.1"}) {
          CHECK(traffic_of(recorder, block) ==
                std::string(sequence_parallel ? "0 all-reduces, 2 all-gathers, 2 reduce-scatters"
                                              : "2 all-reduces, 0 all-gathers, 0 reduce-scatters"));
        }
        // Besides the blocks: the embedding, the head, and the loss or the sum of gradients.
        return std::ssize(recorder.collectives()) - (sequence_parallel ? 8 : 4);
      };
      const auto loss = loss_of(*model, text);
      CHECK(check_blocks() == (sequence_parallel ? 3 : 2));
      recorder.clear();
      loss.backward();
      CHECK(check_blocks() == (sequence_parallel ? 3 : 1));
      const auto sums = gradient_sums(recorder);
      REQUIRE(sums.size() == (sequence_parallel ? 1U : 0U));
      CHECK((sums.empty() || sums[0].kind == Collective::AllReduce));
    }
  }

  TEST_CASE_RANKS("recomputing a sublayer gathers its input again and skips its sum", 2) {
    auto model = models::llama(tiny_llama());
    models::parallelize(*model, ParallelDims{.tp = 2}.build_mesh(world),
                        {.recompute = models::RecomputeMode::Gather});
    const auto loss = loss_of(*model, Text::random(37, 2, 8));
    const CollectiveRecorder recorder;
    loss.backward();
    INFO(recorder.to_string());
    // Two layers of two sublayers, the embedding and the head.
    CHECK(recorder.count(Collective::AllGather) == 2 * 4 + 1);
    CHECK(recorder.count(Collective::ReduceScatter) == 4 + 1);
  }

  TEST_CASE_RANKS("a Llama step equals one process on every mesh", 1, 2, 4) {
    for (const auto& dims : all_dims(world)) {
      for (const bool tied : {false, true}) {
        INFO(describe(dims), ", tied: ", tied);
        auto config = tiny_llama();
        config.tie_word_embeddings = tied;
        config.attention_bias = config.mlp_bias = tied;
        check_llama_step(config, dims.build_mesh(world), true, 5, 7);
        check_llama_step(config, dims.build_mesh(world), false, 3, 4);
      }
    }
  }

  TEST_CASE_RANKS("a Llama step equals one process with all three axes", 8) {
    check_llama_step(tiny_llama(), ParallelDims{2, 2, 2}.build_mesh(world), true, 6, 5);
  }

  TEST_CASE_RANKS("any heads and widths and vocabulary and length fit any degree", 2, 4) {
    struct Sizes {
      int64_t heads, kv_heads, hidden, intermediate, vocabulary, batch, length;
    };
    const auto mesh = ParallelDims{.tp = world.size()}.build_mesh(world);
    for (const auto& sizes : std::vector<Sizes>{{9, 3, 18, 23, 11, 2, 5},
                                                {12, 3, 7, 5, 5, 1, 7},
                                                {8, 2, 10, 9, 13, 3, 2},
                                                {5, 5, 9, 2, 2, 2, 3},
                                                {3, 1, 6, 7, 9, 1, 1},
                                                {1, 1, 5, 1, 3, 2, 3},
                                                {2, 2, 4, 4, 50257, 1, 4}}) {
      INFO(sizes.heads, " heads and ", sizes.kv_heads, " KV heads");
      auto config = tiny_llama();
      config.num_hidden_layers = 1;
      config.num_attention_heads = sizes.heads;
      config.num_key_value_heads = sizes.kv_heads;
      config.head_dim = 4;
      config.hidden_size = sizes.hidden;
      config.intermediate_size = sizes.intermediate;
      config.vocab_size = sizes.vocabulary;
      for (const bool sequence_parallel : {true, false}) {
        config.tie_word_embeddings = sequence_parallel;
        check_llama_step(config, mesh, sequence_parallel, sizes.batch, sizes.length);
      }
    }
  }

  TEST_CASE_RANKS("with fewer KV heads than ranks every rank attends with its own heads", 4) {
    auto config = tiny_llama();
    config.num_attention_heads = 9;
    config.num_key_value_heads = 3;
    config.head_dim = 4;
    auto model = models::llama(config);
    at::Tensor attended;
    // Registered before the plan's hooks, so it sees the result of attention where it was computed.
    register_forward_pre_hook(*model->blocks[0]->self_attn->o_proj,
                              [&](Tensors& inputs) { attended = inputs[0]; });
    models::parallelize(*model, ParallelDims{.tp = 4}.build_mesh(world));
    const StrictMode strict;
    const auto logits = model(Text::random(config.vocab_size, 2, 6).tokens.to(world.device()));
    CHECK(local_part(attended).size(2) == (world.rank() == 0 ? 3 : 2) * 4);
    CHECK(local_part(logits).size(2) == (world.rank() < 3 ? 10 : 7));
  }

  TEST_CASE_RANKS("a tied embedding and head are still one weight after a step", 4) {
    auto config = tiny_llama();
    config.tie_word_embeddings = true;
    auto [model, reference] = twin_models(config);
    const auto mesh = ParallelDims{1, 2, 2}.build_mesh(world);
    models::parallelize(*model, mesh);
    const auto text = Text::random(config.vocab_size, 4, 5);
    backpropagate(*model, text.split_over(mesh));
    backpropagate(*reference, text);
    torch::optim::SGD(model->parameters(), 0.5).step();
    torch::optim::SGD(reference->parameters(), 0.5).step();
    const auto* head = model->named_children()["lm_head"]->as<torch::nn::Linear>();
    CHECK(head->weight.is_same(model->named_parameters()["model.embed_tokens.weight"]));
    assert_params_equal(*model, *reference, kReordered);
    assert_close(model(text.tokens.to(world.device())), reference(text.tokens), kReordered);
  }
}

TEST_CASE_RANKS("plain embeddings get the dropout of distributed ones, anew in each pass", 2) {
  auto config = tiny_llama();
  config.attention_dropout = 0.3;
  auto model = models::llama(config);
  const auto mesh = ParallelDims{.tp = 2}.build_mesh(world);
  models::parallelize(*model, mesh);
  const auto embeddings = torch::randn({2, 6, config.hidden_size});
  const auto two_passes = [&](const at::Tensor& input) {
    manual_seed(4);
    const auto first = full_tensor(model->forward_embeddings(input));
    return torch::stack({first, full_tensor(model->forward_embeddings(input))});
  };
  const auto logits = two_passes(embeddings);
  CHECK_FALSE(logits[0].equal(logits[1]));
  assert_close(logits, two_passes(distribute_tensor(embeddings, mesh["tp"], {Replicate()})),
               kReordered);
}

}  // namespace tessera::testing
