#include "support/common.h"
#include "support/training_step.h"

namespace tessera::testing {
namespace {

struct OwnAttentionImpl : torch::nn::Module {
  /// Four query heads share two KV heads.
  at::Tensor forward(const at::Tensor& input, const std::optional<at::Tensor>& mask, bool is_causal,
                     double dropout) {
    const auto parts =
        qkv(input).unflatten(2, {8, 4}).transpose(1, 2).split_with_sizes({4, 2, 2}, 1);
    return at::scaled_dot_product_attention(parts[0], parts[1], parts[2], mask, dropout, is_causal,
                                            std::nullopt, /*enable_gqa=*/true);
  }

  nn::Linear qkv = register_module("qkv", nn::Linear(5, 32));
};
TESSERA_MODULE(OwnAttention);

}  // namespace

TEST_SUITE("long sequences, on any device") {
  TEST_CASE_RANKS("a program's own attention keeps its queries on a sharded sequence", 3) {
    const auto mesh = line_mesh(world);
    const DeviceMesh alone(world, {{"x", 1}}, {world.rank()});
    for (const int64_t length : {2, 13}) {
      auto window = torch::ones({length, length}, at::kBool).tril().triu(-3);
      window[0].zero_();
      using Case = std::tuple<std::optional<at::Tensor>, bool, double>;
      for (const auto& [mask, is_causal, dropout] :
           {Case{{}, true, 0}, Case{{}, false, 0}, Case{window, false, 0},
            Case{torch::randn({2, 1, 1, length}), false, 0}, Case{{}, true, 0.3}}) {
        // A GPU's fused kernel draws the dropout, and needs the whole sequence for that.
        if (dropout > 0 && !world.device().is_cpu()) {
          continue;
        }
        INFO(length, " tokens, causal ", is_causal, ", mask ", mask.has_value(), ", dropout ",
             dropout);
        auto [layer, reference] = twins([] { return OwnAttention(); });
        parallelize_module(*layer, mesh, {{"", ContextParallel()}});
        if (dropout > 0) {
          replicate(*reference, alone);
        }
        const auto input = torch::randn({2, length, 5});
        const auto there = mask ? std::optional(mask->to(world.device())) : mask;
        const CollectiveRecorder recorder;
        manual_seed(3);
        const auto output = layer(input.to(world.device()), there, is_causal, dropout);
        CHECK(placements_of(output) == Placements{Shard(2)});
        CHECK(recorder.count(Collective::AllGather) == 2);
        backward_from(output);
        CHECK_MESSAGE(recorder.unplanned().empty(), recorder.to_string());
        CHECK(recorder.count(Collective::AllGather) == 4);
        CHECK(recorder.count(Collective::ReduceScatter) == 2);
        manual_seed(3);
        const auto expected = reference(input, mask, is_causal, dropout);
        backward_from(expected);
        assert_close(full_tensor(output), full_tensor(expected), kReordered);
        assert_close(full_tensor(layer->qkv->weight.grad()),
                     full_tensor(reference->qkv->weight.grad()), kReordered);
      }
    }

    // A causal query's work is its position.
    const auto work =
        local_part(distribute_tensor(counting({100}) + 1, mesh, {Shard(0, {.zigzag = true})}));
    CHECK(work.sum().item<double>() == doctest::Approx(5050.0 / 3).epsilon(0.05));
  }

  TEST_CASE_RANKS("a model on a sharded sequence has the numbers and the dropout of one rank", 4) {
    auto dropping = tiny_llama();
    dropping.attention_dropout = 0.2;
    dropping.num_key_value_heads = 1;
    const models::Gpt2Config gpt2{.vocab_size = 37, .n_embd = 12, .n_layer = 1, .n_head = 3};
    const auto text = Text::random(37, 2, 11);
    for (const auto& config : std::vector<models::ModelConfig>{tiny_llama(), dropping, gpt2}) {
      for (const auto& dims : {ParallelDims{.cp = 4}, ParallelDims{.tp = 2, .cp = 2}}) {
        auto [model, reference] = twin_models(config);
        INFO(model->name(), " on ", describe(dims));
        const auto mesh = dims.build_mesh(world);
        const auto whole = ParallelDims{.dp_replicate = 4}.build_mesh(world);
        models::parallelize(*model, mesh);
        models::parallelize(*reference, whole);
        manual_seed(2);
        const auto loss = backpropagate(*model, text.split_over(mesh));
        manual_seed(2);
        assert_close(loss, backpropagate(*reference, text), kReordered);
        assert_grads_close(*model, *reference, kReordered);
      }
    }
  }

  TEST_CASE_RANKS("the head and the loss in chunks equal those of the whole logits", 2) {
    // Enough classes for two chunks on the CPU.
    constexpr int64_t kClasses = 1 << 18;
    const auto mesh = line_mesh(world);
    for (const auto& [classes, rows] : {std::pair<int64_t, int64_t>{kClasses + 1, 259}, {1, 1}}) {
      const auto features = torch::randn({1, rows, 2}).requires_grad_();
      const auto weight = torch::randn({classes, 2}).requires_grad_();
      auto targets = torch::randint(classes, {1, rows});
      targets.slice(1, 3, 9).fill_(-100);
      const auto placed = [&](const at::Tensor& tensor, const Placements& placements) {
        return distribute_tensor(tensor.detach().to(world.device()), mesh, placements)
            .requires_grad_();
      };
      const auto own_features = placed(features, {Shard(1)});
      const auto own_weight = placed(weight, {Shard(0)});
      const CrossEntropyOptions options{.label_smoothing = 0.1};
      const auto loss = linear_cross_entropy(own_features, {own_weight, 0.5, 3.0},
                                             targets.to(world.device()), options);
      (loss * 2).backward();
      at::Tensor expected = torch::zeros({});
      if (world.rank() == 0) {
        expected = cross_entropy((at::linear(features, weight) / 6).tanh() * 3, targets, options);
        (expected * 2).backward();
      }
      const Tensors ours{full_tensor(loss), full_tensor(own_features.grad()),
                         full_tensor(own_weight.grad())};
      CHECK(ours[2].sizes() == weight.sizes());
      if (world.rank() == 0) {
        assert_close(ours[0], expected, kReordered);
        assert_close(ours[1], features.grad(), {1e-4, 1e-7});
        assert_close(ours[2], weight.grad(), {1e-4, 1e-7});
      }
    }
  }
}

TEST_CASE_RANKS("a model's loss over a large vocabulary equals that of its logits", 4) {
  auto config = tiny_llama();
  config.vocab_size = 1 << 17;
  const auto text = Text::random(config.vocab_size, 3, 43);
  for (const auto& dims :
       {ParallelDims{.dp_replicate = 2, .cp = 2}, ParallelDims{.dp_shard = 2, .tp = 2}}) {
    config.tie_word_embeddings = dims.tp > 1;
    auto [model, reference] = twin_models(config);
    const auto mesh = dims.build_mesh(world);
    models::parallelize(*model, mesh);
    models::parallelize(*reference, mesh);
    const auto [tokens, targets] = text.split_over(mesh);
    const StrictMode strict;
    const auto loss = model->loss(tokens, targets);
    loss.backward();
    assert_close(loss, backpropagate(*reference, {tokens, targets}), kReordered);
    assert_grads_close(*model, *reference, kReordered);
  }
}

TEST_CASE("a step over a large vocabulary never holds the whole logits") {
  auto config = tiny_llama();
  config.vocab_size = 1 << 17;
  const TemporaryFolder folder;
  write_file(folder / "config.json", models::config_json(config));
  const TrainOptions job{.model = folder / "config.json", .batch = 4, .sequence_length = 1024};
  CHECK(explain(job).memory.peak < 4096 * config.vocab_size * 4 / 8);
}

TEST_CASE("on 8 ranks of a long sequence, a rank has 0.15 of one process's activations at most") {
  TrainOptions job{.model = "llama3-1b", .batch = 1, .sequence_length = 32768};
  const auto whole = explain(job).memory.activations;
  job.dims.cp = 8;
  const auto explanation = explain(job);
  CHECK(static_cast<double>(explanation.memory.activations) <= 0.15 * static_cast<double>(whole));
  CHECK(explanation.unplanned.empty());
}

}  // namespace tessera::testing
