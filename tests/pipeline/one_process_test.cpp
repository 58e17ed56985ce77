#include "pipeline/layers.h"

namespace tessera::testing {
namespace {

PipelineLayouts split_at(const std::string& name, int64_t micro_batches) {
  return {PipelineLayout::split_at({name}).with_micro_batches(micro_batches)};
}

PipelineLayouts side_by_side(int64_t micro_batches) {
  return PipelineLayouts(2, {.micro_batches = micro_batches});
}

using Noise = at::Tensor (*)(const at::Tensor&);

const std::vector<Noise> kNoises{
    [](const at::Tensor& like) { return torch::randn(like.sizes()); },
    [](const at::Tensor& like) { return torch::rand_like(like); },
    [](const at::Tensor& like) {
      return at::dropout(at::ones_like(like).transpose(0, 1), 0.5, true).transpose(0, 1);
    }};

/// One step of a model that adds noise twice. Returns the loss, and what this rank has drawn.
std::pair<at::Tensor, Tensors> noisy_step(const World& world, const PipelineLayouts& layouts,
                                          Noise noise) {
  torch::manual_seed(5);
  Tensors drawn;
  const torch::nn::Functional noisy(
      [&](const at::Tensor& input) { return input + drawn.emplace_back(noise(input)); });
  torch::nn::Sequential model(torch::nn::Linear(32, 32), noisy, torch::nn::Linear(32, 32), noisy);
  const auto batch = torch::randn({4, 4, 32});
  Pipeline pipeline(world, *model, chain_of(model), layouts);
  const auto loss = pipeline.forward_backward(batch, batch, squared_error);
  for (auto& values : drawn) {
    values = full_tensor(values).flatten(1);
  }
  return {loss, drawn};
}

}  // namespace

TEST_CASE_RANKS("a pipeline gives what one process gives, or says why it cannot", 2) {
  auto [model, reference] = twins(stack_of_layers);
  const auto batch = torch::randn({6, 6});
  SUBCASE("the norm of the gradients, however they are passed") {
    Pipeline pipeline(world, *model, chain_of(model), split_at("4", 2));
    pipeline.forward_backward(batch, batch, squared_error);
    squared_error(reference->forward(batch), batch).backward();
    for (const auto& parameters : {model->parameters(), pipeline.stage().parameters()}) {
      const double most = clip_grad_norm(reference->parameters(), 1e9).item<double>() / 2;
      assert_close(clip_grad_norm(parameters, most), clip_grad_norm(reference->parameters(), most));
      assert_stage_gradients(pipeline, *reference);
    }
    assert_throws([&] { clip_grad_norm({pipeline.stage().parameters()[0]}, 1); },
                  {"a part of its parameters"});
    assert_throws([&] { torch::nn::utils::clip_grad_norm_(pipeline.stage().parameters(), 1e-3); },
                  {"tessera::clip_grad_norm"});
  }
  SUBCASE("the gradient of a tensor that the loss captures") {
    for (const auto& layouts : {split_at("4", 2), side_by_side(2)}) {
      auto [own, whole] = twins(stack_of_layers);
      const auto scale = torch::full({}, 0.5).requires_grad_();
      const auto scaled = [&](const at::Tensor& output, const at::Tensor& targets) {
        return squared_error(output * scale, targets);
      };
      const auto expected = torch::autograd::grad({scaled(whole->forward(batch), batch)}, {scale});
      Pipeline(world, *own, chain_of(own), layouts).forward_backward(batch, batch, scaled);
      if (layouts.size() == 2 || world.rank() == 1) {
        assert_close(scale.grad(), expected[0], kSums);
      }
    }
  }
  SUBCASE("the gradient of a parameter that no segment names") {
    const auto gain = model->register_parameter("gain", torch::full({6}, 0.5));
    const auto same = reference->register_parameter("gain", torch::full({6}, 0.5));
    auto chain = chain_of(model);
    chain.front().forward = [&, inner = chain.front().forward](const at::Tensor& input,
                                                               const at::Tensor& inputs) {
      return inner(input * gain, inputs);
    };
    Pipeline pipeline(world, *model, chain, split_at("4", 3));
    pipeline.forward_backward(batch, batch,
                              [&](const at::Tensor& output, const at::Tensor& targets) {
                                return squared_error(output * gain, targets);
                              });
    squared_error(reference->forward(batch * same) * same, batch).backward();
    assert_close(gain.grad(), same.grad(), kSums);
  }
  SUBCASE("a captured result of an earlier graph") {
    for (const auto& [layouts, scheduler] :
         {std::pair(side_by_side(2), &one_f_one_b), std::pair(split_at("4", 3), &zero_bubble)}) {
      auto own = stack_of_layers();
      const auto logarithm = torch::zeros({}).requires_grad_();
      const auto scale = logarithm.exp();
      const auto scaled = [&](const at::Tensor& output, const at::Tensor& targets) {
        return squared_error(output, targets) * scale;
      };
      const auto loss = Pipeline(world, *own, chain_of(own), layouts, {scheduler})
                            .forward_backward(batch, batch, scaled);
      if (layouts.size() == 2 || world.rank() == 1) {
        assert_close(logarithm.grad(), loss.to(at::kFloat), kSums);
      }
    }
  }
  SUBCASE("rates and writes that differ between pipelines") {
    const std::vector<std::function<void(torch::nn::Module&)>> slips{
        [&](auto& stage) {
          optim::SGD(stage, {.lr = static_cast<double>(1 + world.rank())}).step();
        },
        [&](auto& stage) {
          torch::optim::AdamW(stage.parameters(), static_cast<double>(1 + world.rank())).step();
        },
        [&](auto& stage) { world.rank() == 0 ? stage.parameters()[0].detach().zero_() : batch; }};
    for (const auto& slip : slips) {
      auto own = stack_of_layers();
      Pipeline pipeline(world, *own, chain_of(own), PipelineLayouts(2));
      pipeline.forward_backward(batch, batch, squared_error);
      slip(pipeline.stage());
      assert_throws([&] { pipeline.forward_backward(batch, batch, squared_error); },
                    {"0.weight", "differs"});
    }
  }
  SUBCASE("batch norm") {
    const auto step = [&](const PipelineLayouts& layouts, bool trains) {
      auto [own, whole] = twins([] {
        return torch::nn::Sequential(torch::nn::Linear(6, 6), torch::nn::BatchNorm1d(6),
                                     torch::nn::Linear(6, 6));
      });
      own->train(trains);
      whole->train(trains);
      Pipeline pipeline(world, *own, chain_of(own), layouts);
      assert_close(pipeline.forward_backward(batch, batch, squared_error).to(at::kFloat),
                   squared_error(whole->forward(batch), batch), kSums);
    };
    step(split_at("2", 1), /*trains=*/true);
    step(split_at("2", 2), /*trains=*/false);
    assert_throws([&] { step(split_at("2", 2), /*trains=*/true); }, {"norm", "part of the batch"});
    assert_throws([&] { step(side_by_side(1), /*trains=*/true); }, {"norm", "part of the batch"});
  }
  SUBCASE("another stage's parameter") {
    const Pipeline pipeline(world, *model, chain_of(model), split_at("4", 1));
    const std::string name = world.rank() == 0 ? "6.weight" : "0.weight";
    assert_throws([&] { model->named_parameters()[name].norm(); }, {name, "stage"});
  }
  SUBCASE("noise") {
    for (const auto noise : kNoises) {
      assert_close(noisy_step(world, split_at("2", 1), noise).first,
                   noisy_step(world, {PipelineLayout::unsplit({.dp_shard = 2})}, noise).first,
                   kSums);
      const auto own = at::cat(noisy_step(world, side_by_side(2), noise).second);
      const auto all = DistributedTensor::from_local(own, line_mesh(world), {Shard(0)});
      CHECK(std::get<0>(at::unique_dim(all.full_tensor(), 0)).size(0) == 2 * 4);
    }
  }
}

}  // namespace tessera::testing
