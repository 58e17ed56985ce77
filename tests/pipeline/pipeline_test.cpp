#include <tessera/dtensor/torch_hooks/saved_tensors.h>

#include "pipeline/layers.h"
#include "support/common.h"

namespace tessera::testing {
namespace {

TEST_SUITE("pipelines, on any device and over gloo too") {
  TEST_CASE_RANKS("a stock Sequential gives one process's gradients for any batch and length", 2) {
    const std::vector<std::string> halves{"3"};
    const std::vector<std::string> quarters{"1", "4", "6"};
    for (const auto& options :
         std::vector<PipelineOptions>{{gpipe}, {one_f_one_b}, {gpipe, true}}) {
      for (const auto& points : {halves, quarters}) {
        for (const int64_t parts : {1, 2, 7}) {
          auto [model, reference] = twins(stack_of_layers);
          Pipeline pipeline(
              world, *model, chain_of(model),
              {PipelineLayout::split_at(points).on_meshes(2).with_micro_batches(parts)}, options);
          // Gradients accumulate over calls, whose shapes differ.
          for (const int64_t length : {3, 5}) {
            const auto inputs = torch::randn({5, length, 6});
            const auto targets = torch::randn({5, length, 6});
            const auto expected = squared_error(reference->forward(inputs), targets);
            expected.backward();
            assert_close(pipeline.evaluate(inputs, targets, squared_error),
                         expected.to(at::kDouble));
            assert_close(pipeline.forward_backward(inputs, targets, squared_error),
                         expected.to(at::kDouble));
            assert_stage_gradients(pipeline, *reference);
          }
        }
      }
    }
  }

  TEST_CASE_RANKS("unequal pipelines accumulate, skip frozen layers and may get no row", 3) {
    auto [model, reference] = twins(stack_of_layers);
    for (const auto& module : {model, reference}) {
      for (const auto& parameter : module->ptr(0)->parameters()) {
        parameter.requires_grad_(false);
      }
    }
    const PipelineLayouts layouts{
        PipelineLayout::split_at({"2"}).with_micro_batches(2).on_ranks({{2}, {0}}),
        PipelineLayout::unsplit().with_batch_share(2).on_ranks({{1}})};
    Pipeline pipeline(world, *model, chain_of(model), layouts);
    CHECK(pipeline.stage().parameters().size() == std::array{6, 8, 2}[world.rank()]);
    const auto last = pipeline.stage().parameters().back();
    at::Tensor view;
    for (const int64_t rows : {1, 7}) {
      const auto inputs = torch::randn({rows, 6});
      const auto targets = torch::randn({rows, 6});
      squared_error(reference->forward(inputs), targets).backward();
      pipeline.forward_backward(inputs, targets, squared_error);
      assert_stage_gradients(pipeline, *reference);
      view = view.defined() || !last.grad().defined() ? view : last.grad().alias();
    }
    CHECK(difference(view, last.grad(), kExact) == "");
    assert_close(clip_grad_norm(pipeline, 0.5), clip_grad_norm(reference->parameters(), 0.5));
    assert_stage_gradients(pipeline, *reference);
  }
}

TEST_CASE_RANKS("a stage that is recomputed draws the same plain noise again", 1) {
  auto [model, reference] = twins(stack_of_layers);
  const auto draw_after_step = [&](torch::nn::Sequential& layers, bool recomputes) {
    auto chain = chain_of(layers);
    chain[0].forward = [layer = chain[0].forward](const auto& activation, const auto& inputs) {
      return layer(activation + torch::randn(activation.sizes()), inputs);
    };
    Pipeline pipeline(world, *layers, chain, {PipelineLayout::unsplit()}, {gpipe, recomputes});
    const auto batch = counting({3, 6}).sin();
    manual_seed(2);
    pipeline.forward_backward(batch, batch, squared_error);
    return torch::randn({2});
  };
  CHECK(draw_after_step(model, true).equal(draw_after_step(reference, false)));
  assert_grads_close(*model, *reference, kSums);
}

TEST_CASE_RANKS("a recomputed stage that ends in a complex tensor gets its gradients", 2) {
  auto [model, reference] =
      twins([] { return torch::nn::Sequential(torch::nn::Linear(6, 6), torch::nn::Linear(4, 6)); });
  const auto spectral = [](Chain chain) {
    chain[0].forward = [layer = chain[0].forward](const auto& activation, const auto& inputs) {
      return at::fft_rfft(layer(activation, inputs));
    };
    chain[1].forward = [layer = chain[1].forward](const auto& activation, const auto& inputs) {
      return layer(activation.abs(), inputs);
    };
    return chain;
  };
  Pipeline pipeline(world, *model, spectral(chain_of(model)), {PipelineLayout::split_at({"1"})},
                    {gpipe, true});
  const auto batch = counting({3, 6}).sin();
  pipeline.forward_backward(batch, batch, squared_error);
  const auto plain = spectral(chain_of(reference));
  squared_error(plain[1].forward(plain[0].forward(batch, batch), batch), batch).backward();
  assert_stage_gradients(pipeline, *reference);
}

TEST_CASE_RANKS("an activation keeps its order in memory from stage to stage", 2) {
  auto [model, reference] =
      twins([] { return torch::nn::Sequential(torch::nn::Linear(6, 6), torch::nn::Linear(6, 6)); });
  const auto turning = [](Chain chain) {
    chain[0].forward = [layer = chain[0].forward](const auto& activation, const auto& inputs) {
      return layer(activation, inputs).view({-1, 2, 3}).transpose(1, 2);
    };
    chain[1].forward = [layer = chain[1].forward](const auto& activation, const auto& inputs) {
      return layer(activation.transpose(1, 2).view({-1, 6}), inputs);
    };
    return chain;
  };
  Pipeline pipeline(world, *model, turning(chain_of(model)), {PipelineLayout::split_at({"1"})});
  const auto batch = counting({3, 6}).sin();
  pipeline.forward_backward(batch, batch, squared_error);
  squared_error(reference->forward(batch), batch).backward();
  assert_stage_gradients(pipeline, *reference);

  const auto build = [&](const World& dry) -> TrainingStep {
    torch::nn::Sequential layers(torch::nn::Linear(6, 6), torch::nn::Linear(6, 6));
    const auto stages = std::make_shared<Pipeline>(
        dry, *layers, turning(chain_of(layers)), PipelineLayouts{PipelineLayout::split_at({"1"})});
    return {layers.ptr(), [=] { stages->forward_backward(batch, batch, squared_error); }};
  };
  CHECK_NOTHROW(explain(2, build, world.rank()));
}

TEST_CASE_RANKS("1F1B holds at most as many micro-batches as there are stages", 3) {
  constexpr int64_t kParts = 8;
  for (const bool alternates : {true, false}) {
    auto model = stack_of_layers();
    const auto layout = PipelineLayout::split_at({"2", "4"}).with_micro_batches(kParts);
    // Each forward pass leaves a token in its graph, which lives as long as the activations do.
    const auto token = std::make_shared<int>();
    int64_t most = 0;
    auto chain = chain_of(model);
    auto& first = chain[2 * world.rank()];
    first.forward = [&, layer = first.forward](const auto& activation, const auto& inputs) {
      const detail::SavedTensorHooks counted(
          [&, own = std::make_shared<std::shared_ptr<int>>(token)](const at::Tensor& saved) {
            return [own, saved = saved.detach()] { return saved; };
          });
      most = std::max(most, token.use_count() - 1);
      return layer(activation, inputs);
    };
    Pipeline pipeline(world, *model, chain, {layout}, {alternates ? one_f_one_b : gpipe});
    pipeline.forward_backward(torch::randn({kParts, 6}), torch::randn({kParts, 6}), squared_error);
    CHECK(most == (alternates ? 3 - world.rank() : kParts));
    CHECK(token.use_count() == 1);
  }
}

TEST_CASE_RANKS("mistakes in a pipeline are errors on every rank", 2) {
  const auto refuses = [&](const PipelineLayouts& layouts, const std::string& cause) {
    auto model = stack_of_layers();
    assert_throws([&] { Pipeline(world, *model, chain_of(model), layouts); }, {cause});
  };
  refuses({PipelineLayout::split_at({"9"})}, "no stage can begin at \"9\"");
  refuses({PipelineLayout::split_at({"2", "4"}).on_meshes(2)}, "3 stages for 2 meshes");
  refuses({PipelineLayout::split_at({"2"}).on_meshes({{.tp = 1}, {.tp = 2}})}, "tessera run -n 3");
  // A layout is an aggregate, so its members may also be given in order.
  refuses({{{{}, {}}, {"2"}, 1, 1, {{1}, {1}}}}, "rank 1 is used twice");
  refuses({PipelineLayout::unsplit(), PipelineLayout::unsplit().with_batch_share(0)},
          "pipeline 1 has an empty batch");
  refuses({PipelineLayout::split_at({world.rank() == 0 ? "2" : "4"})}, "on rank 1 differ");

  auto model = stack_of_layers();
  auto shortened = chain_of(model);
  shortened.resize(6);
  const PipelineLayouts halves{PipelineLayout::split_at({"4"})};
  assert_throws([&] { Pipeline(world, *model, shortened, halves); }, {"6.weight is in no segment"});
  Pipeline pipeline(world, *model, chain_of(model), halves);
  const auto own = torch::full({2, 6}, static_cast<double>(world.rank()));
  assert_throws([&] { pipeline.forward_backward(own, own, squared_error); }, {"whole batch"});
  assert_throws([&] { model->forward(torch::ones({2, 6})); }, {"is not in the mesh"});

  auto unequal = stack_of_layers();
  unequal->parameters()[0].detach().add_(world.rank());
  assert_throws(
      [&] {
        Pipeline(world, *unequal, chain_of(unequal), PipelineLayouts(2, PipelineLayout::unsplit()));
      },
      {"0.weight", "differs"});
}

}  // namespace
}  // namespace tessera::testing
