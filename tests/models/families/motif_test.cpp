#include "support/common.h"
#include "support/training_step.h"

namespace tessera::testing {
namespace {

/// A plan in PyTorch's usual form. It leaves the embedding whole, and shards PolyNorm's width.
void apply_plan_by_hand(models::DecoderImpl& model, const DeviceMesh& tp, const char* head) {
  parallelize_module(
      model, tp,
      {{"model.norm", SequenceParallel()},
       {head, ColwiseParallel().input_layouts(Shard(1)).output_layouts(Shard(-1)).use_local_output(
                  false)}});
  const auto none = std::nullopt;
  for (const auto& block : model.layers()) {
    parallelize_module(
        *block, tp,
        {{"input_layernorm", SequenceParallel()},
         {"post_attention_layernorm", SequenceParallel()},
         {"self_attn", PrepareModuleInput({Shard(1), Replicate(), none, none, none},
                                          {Replicate(), Replicate(), none, none, none})},
         {"self_attn.q_proj", ColwiseParallel()},
         {"self_attn.k_proj", ColwiseParallel()},
         {"self_attn.v_proj", ColwiseParallel()},
         {"self_attn.o_proj", RowwiseParallel().output_layouts(Shard(1))},
         {"mlp", PrepareModuleInput({Shard(1)}, {Replicate()})},
         {"mlp.gate_proj", ColwiseParallel()},
         {"mlp.down_proj", RowwiseParallel().output_layouts(Shard(1))},
         {"mlp.up_proj", ColwiseParallel()}});
  }
}

void check_motif_step(const World& world, const ParallelDims& dims) {
  INFO(describe(dims));
  auto config = tiny_motif();
  config.tie_word_embeddings = dims.dp_replicate == 1;
  auto [model, reference] = twins([&] { return models::motif(config); });
  const auto mesh = models::parallelize_motif(*model, world, dims);
  assert_params_equal(*model, *reference);
  model->tracks_qk_logits = reference->tracks_qk_logits = true;
  const auto text = Text::random(config.vocab_size, 5, 6);
  const CollectiveRecorder recorder;
  assert_close(backpropagate(*model, text.split_over(mesh)), backpropagate(*reference, text));
  CHECK_MESSAGE(recorder.fallbacks().empty(), recorder.to_string());
  assert_grads_close(*model, *reference, kReordered);
  for (size_t layer = 0; layer < model->blocks.size(); ++layer) {
    const auto& logits = model->blocks[layer]->self_attn->qk_logits;
    assert_close(logits, reference->blocks[layer]->self_attn->qk_logits, kReordered);
    if (dims.tp > 1) {
      CHECK(placements_of(logits).back() == Placement(Shard(0)));
      CHECK(local_part(logits).numel() == config.num_attention_heads / dims.tp);
    }
  }
}

}  // namespace

TEST_SUITE("Motif, on any device") {
  TEST_CASE("PolyNorm mixes three normalised powers") {
    models::PolyNorm norm;
    load_full_state_dict(
        *norm, {{"weight", torch::tensor({0.5F, 0.3F, 0.2F})}, {"bias", torch::tensor({0.1F})}});
    assert_close(norm(torch::tensor({1.F, 2.F, -3.F, 0.5F})),
                 torch::tensor({0.3020F, 0.8382F, -0.6308F, 0.1726F}), {0, 5e-5});
  }

  TEST_CASE("differential attention and its largest logits follow the formulas") {
    const auto config = tiny_motif();
    auto model = models::motif(config);
    const int64_t length = 5;
    const auto input = torch::randn({1, length, config.hidden_size});
    const models::AttentionContext unrotated{
        .rotations = {{torch::ones({length, 2}), torch::zeros({length, 2})}},
        .observers = {&models::AttentionImpl::note_largest_logits}};
    const auto hidden = ~torch::ones({length, length}, at::kBool).tril();
    for (const auto& [layer, initial] : {std::pair(0, -0.009915), std::pair(1, 0.2)}) {
      const auto& attention = model->blocks[layer]->self_attn;
      const auto weights = attention->named_parameters();
      const auto head = [&](const char* name, int64_t index, int64_t count = 1) {
        return input[0].mm(weights[name].narrow(0, 4 * index, 4 * count).t());
      };
      const auto lambda = weights["lambda_q1"].dot(weights["lambda_k1"]).exp() -
                          weights["lambda_q2"].dot(weights["lambda_k2"]).exp() + initial;
      Tensors pairs;
      Tensors maxima;
      for (int64_t pair = 0; pair < 4; ++pair) {
        const auto attend = [&](int64_t member) {
          const auto logits = head("q_proj.weight", 2 * pair + member)
                                  .mm(head("k_proj.weight", pair / 2 * 2 + member).t())
                                  .div(2)
                                  .masked_fill(hidden, -INFINITY);
          maxima.push_back(logits.max());
          return logits.softmax(1);
        };
        const auto signal = attend(0);
        const auto mixed = (signal - lambda * attend(1)).mm(head("v_proj.weight", pair / 2 * 2, 2));
        pairs.push_back((1 - initial) * mixed / (mixed.square().mean(1, true) + 1e-5).sqrt());
      }
      assert_close(attention(input, unrotated)[0],
                   at::cat(pairs, 1).mm(weights["o_proj.weight"].t()), kReordered);
      assert_close(attention->qk_logits, at::stack(maxima), kReordered);
    }
  }

  TEST_CASE_RANKS("a plan that leaves the embedding whole and shards PolyNorm is exact", 2, 4) {
    for (const char* head : {"output", "lm_head"}) {
      INFO(std::string(head));
      auto config = tiny_motif();
      config.tie_word_embeddings = std::string_view(head) == "lm_head";
      auto [model, reference] = twins([&] { return models::motif(config); });
      apply_plan_by_hand(*model, line_mesh(world), head);
      reference->to(world.device());
      const auto tokens = Text::random(config.vocab_size, 2, 8).tokens.to(world.device());
      // With the second name, the optional arguments of attention are in use too.
      const auto mask =
          config.tie_word_embeddings ? counting({2, 8}).ge(3).to(world.device()) : at::Tensor();
      const auto positions =
          mask.defined() ? torch::randint(20, {2, 8}).to(world.device()) : at::Tensor();
      const auto logits = model(tokens, mask, positions);
      const auto expected = reference(tokens, mask, positions);
      CHECK(placements_of(logits) == Placements{Shard(2)});
      assert_close(logits, expected, kReordered);
      backward_from(logits / logits.size(2));
      backward_from(expected / expected.size(2));
      assert_grads_close(*model, *reference, kReordered);
      CHECK(skipped_hooks(*model).empty());
    }
  }

  TEST_CASE_RANKS("Motif and its QK logits equal one process for all three degrees", 1, 4) {
    for (const auto& dims : all_dims(world)) {
      check_motif_step(world, dims);
    }
  }

  TEST_CASE_RANKS("Motif equals one process with all three axes", 8) {
    check_motif_step(world, {2, 2, 2});
  }
}

}  // namespace tessera::testing
