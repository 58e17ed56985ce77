#include <tessera/runtime/support/memory_meter.h>

#include "support/common.h"
#include "support/training_step.h"

namespace tessera::testing {
namespace {

using models::RecomputeMode;

constexpr Tolerance kLogitTolerance{0, 2e-5};
constexpr std::array kRecomputeModes{RecomputeMode::None, RecomputeMode::Gather,
                                     RecomputeMode::Block};

DeviceMesh sequence_mesh(const World& world) {
  return ParallelDims{.tp = world.size()}.build_mesh(world);
}

at::Tensor trainable_copy(const at::Tensor& tensor) {
  return full_tensor(tensor).detach().clone().requires_grad_();
}

/// What a forward pass leaves allocated for its backward pass.
int64_t bytes_kept_for_backward(const World& world, const models::PlanOptions& options) {
  const models::LlamaConfig config{
      .vocab_size = 64, .hidden_size = 64, .intermediate_size = 176, .num_hidden_layers = 4};
  const auto mesh = sequence_mesh(world);
  auto model = models::llama(config);
  models::parallelize(*model, mesh, options);
  const auto text = Text::random(config.vocab_size, 2, 64);
  detail::MemoryMeter bytes;
  const auto loss = loss_of(*model, text);
  const int64_t kept = bytes.now();
  loss.backward();
  return kept;
}

}  // namespace

TEST_SUITE("sequence-parallel Llama, on any device") {
  TEST_CASE_RANKS("logits and gradients hold with padding and positions and recomputation", 2, 3) {
    auto config = tiny_llama();
    config.attention_bias = config.mlp_bias = true;
    // Only the last shard of the sequence reaches the positions that stretch the rotations.
    config.max_position_embeddings = 5;
    config.rope = {.rope_type = "dynamic", .factor = 2};
    const auto mask = torch::arange(7).ge(torch::tensor({0, 3}).unsqueeze(1)).to(world.device());
    const auto positions = (mask.cumsum(1) - 1).clamp_min(0);
    for (const auto mode : kRecomputeModes) {
      INFO("recompute mode ", static_cast<int>(mode));
      auto [model, reference] = twin_models(config);
      models::parallelize(*model, sequence_mesh(world), {.recompute = mode});
      reference->to(world.device());
      const auto tokens = Text::random(config.vocab_size, 2, 7).tokens.to(world.device());
      const auto input = trainable_copy(model->embed(tokens));
      const auto reference_input = trainable_copy(reference->embed(tokens));
      const auto logits = full_tensor(model->forward_embeddings(input, mask, positions));
      const auto expected = reference->forward_embeddings(reference_input, mask, positions);
      assert_close(logits, expected, kLogitTolerance);
      backward_from(logits / config.vocab_size);
      backward_from(expected / config.vocab_size);
      assert_close(input.grad(), reference_input.grad(), kLogitTolerance);
      assert_grads_close(*model, *reference, kReordered);

      // Left padding is never attended, so the padded row equals the same row without it.
      assert_close(model(tokens, mask)[1].slice(0, 3),
                   model(tokens.masked_fill(~mask, 0), mask)[1].slice(0, 3), kExact);
      const auto padded = model(tokens.slice(0, 1), mask.slice(0, 1), positions.slice(0, 1));
      assert_close(padded.slice(1, 3), reference(tokens.slice(0, 1).slice(1, 3)), kLogitTolerance);
    }
  }

  TEST_CASE_RANKS("labels shift across shards and every valid token weighs the same", 2) {
    auto [model, reference] = twin_models(tiny_llama());
    models::parallelize(*model, sequence_mesh(world), {.recompute = RecomputeMode::Gather});
    reference->to(world.device());
    const auto tokens = Text::random(37, 2, 8).tokens.to(world.device());
    // The first shard of the sequence has one target a row, and the second has three.
    const auto labels =
        tokens.masked_fill(torch::arange(8, world.device()).lt(4), -100).slice(1, 1);
    const auto loss = tessera::cross_entropy(model(tokens).slice(1, 0, -1), labels);
    const auto expected =
        F::cross_entropy(reference(tokens).slice(1, 0, -1).flatten(0, 1), labels.flatten());
    assert_close(loss, expected);
    loss.backward();
    expected.backward();
    assert_grads_close(*model, *reference, kReordered);
  }

  TEST_CASE_RANKS("input embeddings and a soft prompt train through a frozen model", 2) {
    for (const auto mode : kRecomputeModes) {
      INFO("recompute mode ", static_cast<int>(mode));
      auto [model, reference] = twin_models(tiny_llama());
      models::parallelize(*model, sequence_mesh(world), {.recompute = mode});
      reference->to(world.device());
      const auto text = Text::random(37, 1, 7).to(world.device());
      const auto train = [&](models::LanguageModel& frozen, int64_t trained_tokens) {
        for (const auto& parameter : frozen->parameters()) {
          parameter.requires_grad_(false);
        }
        const auto learnt = trainable_copy(frozen->embed(text.tokens.slice(1, 0, trained_tokens)));
        torch::optim::Adam optimizer(Tensors{learnt}, 1e-2);
        Tensors losses;
        for (int step = 0; step < 5; ++step) {
          optimizer.zero_grad();
          const auto input =
              trained_tokens == 7
                  ? learnt
                  : at::cat({learnt, frozen->embed(text.tokens.slice(1, trained_tokens))}, 1);
          losses.push_back(
              tessera::cross_entropy(frozen->forward_embeddings(input, {}, {}), text.targets));
          losses.back().backward();
          optimizer.step();
        }
        return full_tensor(at::stack(losses));
      };
      for (const int64_t trained_tokens : {7, 2}) {
        const auto losses = train(model, trained_tokens);
        assert_close(losses, train(reference, trained_tokens), kReordered);
        CHECK(losses.diff().max().item<double>() < 0);
      }
      CHECK_FALSE(model->parameters()[1].grad().defined());
    }
  }

  TEST_CASE_RANKS("recomputed weights get gradients when the embeddings are frozen", 4) {
    const auto mesh = ParallelDims{1, 2, 2}.build_mesh(world);
    for (const auto mode : kRecomputeModes) {
      INFO("recompute mode ", static_cast<int>(mode));
      auto [model, reference] = twin_models(tiny_llama());
      model->parameters()[0].requires_grad_(false);
      reference->parameters()[0].requires_grad_(false);
      models::parallelize(*model, mesh, {.recompute = mode});
      const auto text = Text::random(37, 3, 5);
      assert_close(backpropagate(*model, text.split_over(mesh)), backpropagate(*reference, text));
      assert_grads_close(*model, *reference, kReordered);
    }
  }

  TEST_CASE_RANKS("recomputation replays dropout and autocast", 4) {
    auto config = tiny_llama();
    config.attention_dropout = 0.3;
    const auto text = Text::random(37, 4, 6);
    const auto trained = [&](const ParallelDims& dims, RecomputeMode mode, at::ScalarType dtype) {
      const auto mesh = dims.build_mesh(world);
      auto model = twin_models(config).first;
      models::parallelize(*model, mesh, {.recompute = mode});
      // The second pass shows that the replay has left the random state as it found it.
      for (int pass = 0; pass < 2; ++pass) {
        std::optional<Autocast> autocast(std::in_place, world.device(), dtype);
        const auto loss = loss_of(*model, text.split_over(mesh));
        autocast.reset();
        loss.backward();
      }
      return model;
    };
    const auto saved = trained({1, 2, 2}, RecomputeMode::None, at::kBFloat16);
    assert_grads_close(*trained({1, 2, 2}, RecomputeMode::Block, at::kBFloat16), *saved, kExact);
    assert_grads_close(*trained({1, 2, 2}, RecomputeMode::Gather, at::kBFloat16), *saved);
    assert_grads_close(*trained({1, 1, 4}, RecomputeMode::Block, at::kFloat),
                       *trained({4, 1, 1}, RecomputeMode::None, at::kFloat), kReordered);
  }
}

TEST_SUITE("memory of a sequence-parallel Llama") {
  TEST_CASE_RANKS("each level of recomputation keeps fewer bytes for backward", 2) {
    const int64_t whole = bytes_kept_for_backward(world, {.sequence_parallel = false});
    const int64_t none = bytes_kept_for_backward(world, {});
    const int64_t gather = bytes_kept_for_backward(world, {.recompute = RecomputeMode::Gather});
    const int64_t block = bytes_kept_for_backward(world, {.recompute = RecomputeMode::Block});
    if (world.rank() == 0) {
      MESSAGE("bytes kept: ", whole, " without sequence parallelism, ", none, " with it, ", gather,
              " with Gather, ", block, " with Block");
    }
    CHECK(none < whole);
    CHECK(gather < none / 2);
    CHECK(block < gather);
  }

  TEST_CASE_RANKS("a recomputed sublayer keeps only its shard of the sequence", 2) {
    auto model = models::llama({.hidden_size = 64, .num_hidden_layers = 1});
    const auto mesh = sequence_mesh(world);
    models::parallelize(*model, mesh, {.recompute = RecomputeMode::Gather});
    const auto& attention = model->blocks[0]->self_attn;
    const models::AttentionContext context{
        .rotations = {{torch::ones({512, 8}), torch::zeros({512, 8})}}};
    detail::MemoryMeter bytes;
    Tensors outputs;
    const auto attend = [&] {
      outputs.push_back(attention(tessera::randn({2, 512, 64}, mesh["tp"], {Shard(1)}), context));
      return bytes.now();
    };
    // The latest gathered input is cached, so the second call shows what each one adds.
    const int64_t first = attend();
    const int64_t shard = 2 * 256 * 64 * 4;
    const int64_t besides_input_and_output = attend() - first - 2 * shard;
    CHECK(besides_input_and_output >= 0);
    CHECK(besides_input_and_output < shard / 10);
  }
}

}  // namespace tessera::testing
