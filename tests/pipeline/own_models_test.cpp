#include "pipeline/layers.h"
#include "support/common.h"

namespace tessera::testing {

TEST_SUITE("own models in pipelines, on any device") {
  TEST_CASE_RANKS("a recomputed stage counts a batch once, and its buffers are gathered as copies",
                  1) {
    auto [model, reference] = twins(
        [] { return torch::nn::Sequential(torch::nn::Linear(6, 6), torch::nn::BatchNorm1d(6)); });
    Pipeline pipeline(world, *model, chain_of(model), {PipelineLayout::unsplit()}, {gpipe, true});
    const auto before = pipeline.gather("1.running_mean");
    const auto batch = counting({4, 6}).sin();
    for (const bool is_training : {true, false}) {
      pipeline.stage().train(is_training);
      reference->train(is_training);
      pipeline.forward_backward(batch, batch, squared_error);
      squared_error(reference->forward(batch), batch).backward();
      for (const auto& buffer : reference->named_buffers()) {
        assert_close(pipeline.gather(buffer.key()), *buffer);
      }
    }
    assert_close(before, at::zeros({6}), kExact);
  }

  TEST_CASE_RANKS("a batch that comes from a graph gets its whole gradient on every rank", 2) {
    for (const auto& layouts :
         {PipelineLayouts{PipelineLayout::split_at({"4"}).with_micro_batches(2)},
          PipelineLayouts(2, PipelineLayout::unsplit()),
          PipelineLayouts{PipelineLayout::unsplit({.dp_replicate = 2}).with_micro_batches(2)}}) {
      auto [model, reference] = twins(stack_of_layers);
      Pipeline pipeline(world, *model, chain_of(model), layouts);
      const auto ours = counting({5, 6}).requires_grad_();
      const auto theirs = counting({5, 6}).requires_grad_();
      const auto shared = ours.sin();
      pipeline.forward_backward(shared, shared.square(), squared_error);
      squared_error(reference->forward(theirs.sin()), theirs.sin().square()).backward();
      assert_close(ours.grad(), theirs.grad(), kSums);
      assert_stage_gradients(pipeline, *reference);

      const auto teacher = counting({5, 6}).requires_grad_();
      pipeline.forward_backward(counting({5, 6}), teacher.sin(),
                                [](const auto& output, const auto& targets) {
                                  return squared_error(output, targets.detach());
                                });
      CHECK_FALSE(teacher.grad().defined());
    }
  }

  TEST_CASE_RANKS("the first stage alone may ask for the gradient of the batch", 2) {
    auto [model, reference] = twins(stack_of_layers);
    Pipeline pipeline(world, *model, chain_of(model), {PipelineLayout::split_at({"4"})});
    const auto ours = counting({5, 6}).sin().requires_grad_(world.rank() == 0);
    const auto theirs = counting({5, 6}).sin().requires_grad_();
    pipeline.forward_backward(ours, counting({5, 6}), squared_error);
    squared_error(reference->forward(theirs), counting({5, 6})).backward();
    CHECK(difference(ours.grad(), world.rank() == 0 ? theirs.grad() : at::Tensor(), kSums) == "");
  }

  TEST_CASE_RANKS("gradients are reduced though the mesh's first stage is frozen", 2) {
    auto [model, reference] = twins(stack_of_layers);
    for (const auto& parameter : model->ptr(0)->parameters()) {
      parameter.requires_grad_(false);
    }
    const PipelineLayouts layouts{
        PipelineLayout::split_at({"2"}).on_meshes(1, {.dp_replicate = 2})};
    replicate(*model, stage_mesh(world, layouts)["dp_replicate"]);
    Pipeline pipeline(world, *model, chain_of(model), layouts);
    const auto batch = counting({4, 6}).sin();
    pipeline.forward_backward(batch, batch, squared_error);
    squared_error(reference->forward(batch), batch).backward();
    assert_close(local_part(model->parameters().back().grad()),
                 reference->parameters().back().grad(), kSums);
  }

  TEST_CASE_RANKS("a loss that throws in every pipeline leaves the earlier gradients", 2) {
    auto [model, reference] = twins(stack_of_layers);
    Pipeline pipeline(world, *model, chain_of(model),
                      PipelineLayouts(2, PipelineLayout::unsplit()));
    const auto batch = counting({4, 6}).sin();
    const auto refuse = [](const at::Tensor&, const at::Tensor&) -> at::Tensor {
      TORCH_CHECK(false, "given up");
    };
    for (int step = 0; step < 2; ++step) {
      pipeline.forward_backward(batch, batch, squared_error);
      assert_throws([&] { pipeline.forward_backward(batch, batch, refuse); }, {"given up"});
      squared_error(reference->forward(batch), batch).backward();
      assert_stage_gradients(pipeline, *reference);
    }
  }
}

TEST_CASE_RANKS("micro-batches get noise of their own from an op with no rule", 1) {
  torch::nn::Sequential model(torch::nn::Linear(6, 6));
  Pipeline pipeline(world, *model, chain_of(model),
                    {PipelineLayout::unsplit().with_micro_batches(2)});
  Tensors draws;
  Tensors shared_draws;
  const auto batch = at::ones({2, 6});
  pipeline.evaluate(batch, batch, [&](const at::Tensor& output, const at::Tensor& targets) {
    draws.push_back(full_tensor(targets.multinomial(64, /*replacement=*/true)));
    shared_draws.push_back(full_tensor(model->parameters()[1].softmax(0).multinomial(64, true)));
    return output.sum();
  });
  CHECK_FALSE(draws.at(0).equal(draws.at(1)));
  CHECK(shared_draws.at(0).equal(shared_draws.at(1)));
}

TEST_CASE_RANKS("a table that rescales its rows is refused if several meshes hold it", 2) {
  const auto pipeline_of = [&](const PipelineLayouts& layouts) {
    torch::nn::Sequential model(
        torch::nn::Embedding(torch::nn::EmbeddingOptions(8, 4).max_norm(0.5)), torch::nn::Tanh());
    return Pipeline(world, *model, chain_of(model), layouts);
  };
  assert_throws([&] { pipeline_of(PipelineLayouts(2, PipelineLayout::unsplit())); },
                {"weight of 0", "max_norm"});
  CHECK_NOTHROW(pipeline_of({PipelineLayout::split_at({"1"})}));
}

}  // namespace tessera::testing
