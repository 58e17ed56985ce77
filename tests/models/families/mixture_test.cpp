#include <tessera/runtime/io/json.h>

#include "support/common.h"
#include "support/training_step.h"

namespace tessera::testing {
namespace {

/// In fp64, so that no choice of experts hangs on rounding.
constexpr Tolerance kInDouble{1e-9, 1e-11};

/// Every expert on every token, with zero weights for those that were not chosen.
at::Tensor mix_densely(const models::MixtureImpl& layer, const at::Tensor& tokens) {
  const auto scores = at::linear(tokens, layer.router).softmax(-1);
  const auto [best, choices] = scores.topk(layer.options.experts_per_token, -1);
  const auto weights = at::zeros_like(scores).scatter(-1, choices, best / best.sum(-1, true));
  const auto halves = at::einsum("bld,eid->blei", {tokens, layer.experts.gate_up}).chunk(2, -1);
  return at::einsum("blei,edi,ble->bld",
                    {at::silu(halves[0]) * halves[1], layer.experts.down, weights});
}

models::ModelConfig tiny_mixtral(const char* changes = "{}") {
  auto json = nlohmann::json::parse(R"({"model_type": "mixtral", "vocab_size": 37,
      "hidden_size": 16, "intermediate_size": 7, "num_hidden_layers": 2, "num_attention_heads": 4,
      "num_key_value_heads": 2, "num_local_experts": 5, "initializer_range": 0.3})");
  json.update(nlohmann::json::parse(changes));
  return detail::parse_config(json.dump(), "tiny_mixtral");
}

int64_t count_of_experts(const CollectiveRecorder& recorder, Collective kind) {
  return std::ranges::count_if(recorder.collectives(), [&](const CollectiveRecord& record) {
    return record.kind == kind && record.op == "experts";
  });
}

at::Tensor loss_with_balance(models::LanguageModelImpl& model, const Text& text) {
  const models::RoutingRecorder routings;
  const auto loss = loss_of(model, text);
  return loss + routings.balancing_loss() * 0.5;
}

}  // namespace

TEST_CASE("the balancing loss is k for an even spread, and leaves out what is not counted") {
  const auto even = torch::full({1, 2, 4}, 0.25);
  assert_close(balancing_losses(even, torch::tensor({0, 1, 2, 3}).view({1, 2, 2})),
               torch::tensor({2.0F}));
  const auto skewed = torch::tensor({0.7F, 0.3F, 0.6F, 0.4F, 0.0F, 1.0F}).view({1, 3, 2});
  assert_close(balancing_losses(skewed, torch::tensor({0, 0, 1}).view({1, 3, 1}),
                                torch::tensor({{1, 1, 0}})),
               torch::tensor({1.3F}));
}

TEST_SUITE("mixtures of experts, on any device") {
  TEST_CASE_RANKS("a mixture takes one exchange of counts and two all-to-alls each way", 3) {
    const auto mesh = line_mesh(world);
    // With two experts a rank has none, with one row two ranks have no token, and with one token
    // most experts get none.
    for (const auto& [experts, rows, length] :
         {std::array<int64_t, 3>{7, 4, 5}, {2, 3, 2}, {7, 1, 1}}) {
      INFO(experts, " experts, ", rows, " rows");
      auto [layer, reference] = twins([&] {
        models::Mixture made(
            models::MixtureOptions{.width = 6, .inner_width = 5, .experts = experts});
        made->to(at::kDouble);
        return made;
      });
      parallelize_module(*layer, mesh, {{"", ExpertParallel()}});
      const auto tokens = torch::randn({rows, length, 6}, at::kDouble).requires_grad_();
      const auto own = shard_batch(tokens.detach(), mesh).requires_grad_();
      CollectiveRecorder recorder;
      const auto output = layer(own);
      REQUIRE_MESSAGE(recorder.collectives().size() == 3, recorder.to_string());
      CHECK(recorder.collectives()[0].bytes == 3 * experts * 8);
      CHECK(recorder.count(Collective::AllToAll) == 2);
      CHECK(recorder.collectives()[1].bytes == rows * length * 2 * 6 * 8);
      recorder.clear();
      backward_from(output);
      CHECK(count_of_experts(recorder, Collective::AllToAll) == 2);
      CHECK_MESSAGE(recorder.unplanned().empty(), recorder.to_string());

      const auto expected = mix_densely(*reference, tokens);
      backward_from(expected);
      assert_close(output, expected, kInDouble);
      assert_close(reference(tokens), expected, kInDouble);
      assert_close(own.grad(), tokens.grad(), kInDouble);
      assert_grads_close(*layer, *reference, kInDouble);
    }

    // Rank r sends r + i rows to rank i.
    const int64_t rank = world.rank();
    const AllToAll exchange({rank, rank + 1, rank + 2}, mesh);
    CHECK(exchange.received_counts() == std::vector{rank, rank + 1, rank + 2});
    const auto rows =
        (counting({3 * rank + 3, 1}) + 100 * rank).to(world.device()).requires_grad_();
    const auto received = exchange.send(rows);
    const std::vector<std::vector<float>> expected{
        {100, 200, 201}, {0, 101, 102, 202, 203, 204}, {1, 2, 103, 104, 105, 205, 206, 207, 208}};
    CHECK(received.cpu().flatten().equal(torch::tensor(expected[rank])));
    const auto squares = exchange.send_back(received.square());
    squares.sum().backward();
    CHECK(squares.equal(rows.square()));
    CHECK(rows.grad().equal(2 * rows));
    assert_throws([&] { exchange.send(rows.slice(0, 1)); }, {"counts add up"});
  }

  TEST_CASE_RANKS("experts and their balancing loss give one process's numbers on any mesh", 4) {
    using enum models::RecomputeMode;
    const auto text = Text::random(37, 3, 7);
    const std::vector<std::pair<ParallelDims, models::PlanOptions>> layouts{
        {{.dp_shard = 4, .ep = 2}, {.recompute = Block}},
        {{.dp_replicate = 2, .tp = 2, .ep = 4}, {.sequence_parallel = false}},
        {{.tp = 4, .ep = 2}, {.recompute = Gather}},
        {{.tp = 2, .cp = 2}, {}},
        {{.dp_shard = 2, .cp = 2, .ep = 4}, {}}};
    for (const auto& [dims, options] : layouts) {
      INFO(describe(dims));
      auto [model, reference] = twin_models(tiny_mixtral());
      const auto mesh = dims.build_mesh(world);
      models::parallelize(*model, mesh, options);
      const CollectiveRecorder recorder;
      const auto loss = loss_with_balance(*model, text.split_over(mesh));
      loss.backward();
      CHECK_MESSAGE(recorder.unplanned().empty(),
                    fmt::to_string(fmt::join(recorder.unplanned(), "\n")));
      const auto expected = loss_with_balance(*reference, text);
      expected.backward();
      assert_close(loss, expected, kReordered);
      assert_grads_close(*model, *reference, kReordered);

      // Given equal gradients, Muon gives equal bits.
      for (const auto& parameter : reference->named_parameters()) {
        const at::NoGradGuard no_grad;
        parameter->mutable_grad() =
            full_tensor(model->named_parameters()[parameter.key()].grad()).cpu();
      }
      optim::Muon(*model).step();
      optim::Muon(*reference).step();
      assert_params_equal(*model, *reference,
                          world.device().is_cpu() ? kExact : Tolerance{0, 1e-4});
    }
    assert_throws([&] { ParallelDims{.tp = 4, .ep = 3}.build_mesh(world); }, {"ep (3)", "divide"});
  }
}

TEST_CASE("Muon takes each expert for a matrix of its own") {
  models::Mixture layer(models::MixtureOptions{.width = 6, .inner_width = 5, .experts = 3});
  const auto& stack = layer->experts.down;
  stack.mutable_grad() = torch::randn_like(stack);
  torch::nn::Module apart;
  for (int64_t expert = 0; expert < 3; ++expert) {
    apart.register_parameter(std::to_string(expert), stack[expert].detach().clone())
        .mutable_grad() = stack.grad()[expert].clone();
  }
  optim::Muon(*layer).step();
  optim::Muon(apart).step();
  CHECK(stack.equal(at::stack(apart.parameters())));
}

}  // namespace tessera::testing
