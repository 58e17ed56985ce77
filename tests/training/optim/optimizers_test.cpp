#include "support/common.h"
#include "support/training_step.h"

namespace tessera::testing {
namespace {

using Step = std::function<void()>;
using MakeStep = std::function<Step(torch::nn::Module&)>;

template <typename Optimizer, typename Options>
MakeStep of_libtorch(const Options& options) {
  return [options](torch::nn::Module& module) -> Step {
    return [optimizer = std::make_shared<Optimizer>(module.parameters(), options)] {
      optimizer->step();
      optimizer->zero_grad();
    };
  };
}

template <typename Optimizer, typename Options>
MakeStep of_ours(Options options) {
  return [options](torch::nn::Module& module) -> Step {
    return [optimizer = std::make_shared<Optimizer>(module, options)] {
      optimizer->step();
      optimizer->zero_grad();
    };
  };
}

/// Trains a distributed Llama by `ours`, and one in one process by `theirs`.
void check_optimizer(const DeviceMesh& mesh, const MakeStep& ours, const MakeStep& theirs) {
  auto config = tiny_llama();
  config.num_hidden_layers = 1;
  auto [model, reference] = twin_models(config);
  // Adagrad makes its state at once.
  model->to(mesh.world().device());
  const auto step = ours(*model);
  const auto reference_step = theirs(*reference);
  models::parallelize(*model, mesh);
  for (int round = 0; round < 3; ++round) {
    const auto text = Text::random(config.vocab_size, 4, 5);
    // A parameter without a gradient sits the step out, and its count of steps too.
    model->parameters().back().requires_grad_(round != 1);
    reference->parameters().back().requires_grad_(round != 1);
    backpropagate(*model, text.split_over(mesh));
    backpropagate(*reference, text);
    const CollectiveRecorder recorder;
    step();
    CHECK(recorder.fallbacks().empty());
    reference_step();
  }
  assert_params_equal(*model, *reference, kReordered);
}

at::Tensor with_gradient_of(const at::Tensor& gradient) {
  auto parameter = at::zeros_like(gradient).requires_grad_();
  parameter.mutable_grad() = gradient;
  return parameter;
}

}  // namespace

TEST_SUITE("optimizers, on any device") {
  TEST_CASE_RANKS("LibTorch's optimizers work unchanged on a sharded model", 4) {
    namespace stock = torch::optim;
    const auto mesh = ParallelDims{1, 2, 2}.build_mesh(world);
    for (const auto& make :
         {of_libtorch<stock::SGD>(stock::SGDOptions(0.1).momentum(0.9).nesterov(true)),
          of_libtorch<stock::Adam>(stock::AdamOptions(0.01).eps(1e-4).amsgrad(true)),
          of_libtorch<stock::AdamW>(stock::AdamWOptions(0.01).eps(1e-4).weight_decay(0.1)),
          of_libtorch<stock::RMSprop>(stock::RMSpropOptions(0.001).eps(1e-4).centered(true)),
          of_libtorch<stock::Adagrad>(stock::AdagradOptions(0.01).eps(1e-3))}) {
      check_optimizer(mesh, make, make);
    }
  }

  TEST_CASE_RANKS("our optimizers equal those of LibTorch in one process", 1, 4) {
    namespace stock = torch::optim;
    const optim::AdamOptions adam{.lr = 0.01, .beta2 = 0.999, .eps = 1e-4, .weight_decay = 0.1};
    for (const auto& dims : all_dims(world)) {
      INFO(describe(dims));
      const auto mesh = dims.build_mesh(world);
      check_optimizer(
          mesh, of_ours<optim::AdamW>(adam),
          of_libtorch<stock::AdamW>(stock::AdamWOptions(0.01).eps(1e-4).weight_decay(0.1)));
      if (dims.dp_replicate == 1 && dims.dp_shard == dims.tp) {
        check_optimizer(
            mesh, of_ours<optim::Adam>(adam),
            of_libtorch<stock::Adam>(stock::AdamOptions(0.01).eps(1e-4).weight_decay(0.1)));
        check_optimizer(
            mesh, of_ours<optim::SGD>(optim::SgdOptions{0.1, 0.9, 0.1}),
            of_libtorch<stock::SGD>(stock::SGDOptions(0.1).momentum(0.9).weight_decay(0.1)));
      }
    }
  }

  TEST_CASE_RANKS("Adam steps a parameter that has gaps, or whose order in memory changes", 1) {
    const auto run = [&](const MakeStep& make) {
      const auto all = counting({4, 6}).sin().to(world.device());
      torch::nn::Module module;
      const auto spaced = module.register_parameter("spaced", all.slice(1, 0, 3));
      const auto turned = module.register_parameter("turned", all.clone());
      const auto step = make(module);
      for (int round = 0; round < 2; ++round) {
        backward_from(spaced.square());
        backward_from(turned.square());
        step();
        turned.set_data(turned.detach().t().contiguous().t());
      }
      return at::stack({all, turned.detach()});
    };
    assert_close(
        run(of_ours<optim::Adam>(optim::AdamOptions{.lr = 0.1, .beta2 = 0.999, .weight_decay = 0})),
        run(of_libtorch<torch::optim::Adam>(torch::optim::AdamOptions(0.1))));
  }

  TEST_CASE_RANKS("a step with clipping's factor equals one on scaled gradients", 2) {
    auto [model, reference] = twins([] { return nn::Linear(19, 7); });
    fully_shard(*model, line_mesh(world));
    optim::AdamW optimizer(*model, {.lr = 0.1, .beta2 = 0.999, .eps = 1e-2});
    torch::optim::AdamW stock(reference->parameters(),
                              torch::optim::AdamWOptions(0.1).eps(1e-2).weight_decay(0));
    const auto input = counting({2, 19}).sin();
    for (const double factor : {0.01, 1.0, 0.3}) {
      backward_from(model(input.to(world.device())));
      optimizer.step_with({.gradient_factor = torch::full({}, factor, at::kDouble)});
      optimizer.zero_grad();
      backward_from(reference(input) * factor);
      stock.step();
      stock.zero_grad();
    }
    assert_params_equal(*model, *reference, kReordered);
  }

  TEST_CASE_RANKS("a step on shards needs no communication even where a shard is empty", 3) {
    auto [model, reference] = twins([] { return nn::Linear(3, 2); });
    fully_shard(*model, line_mesh(world));
    optim::AdamW optimizer(*model);
    torch::optim::AdamW stock(model->parameters());
    backward_from(model(counting({2, 3}).to(world.device())));
    backward_from(reference(counting({2, 3})));
    const CollectiveRecorder recorder;
    optimizer.step();
    stock.step();
    CHECK(recorder.collectives().empty());
    optim::AdamW(*reference).step();
    torch::optim::AdamW(reference->parameters()).step();
    assert_params_equal(*model, *reference, {});
    assert_throws([&] { optim::AdamW(*model, {.lr = -1}); }, {"learning rate"});
    assert_throws([&] { optim::Adam(*model, {.beta2 = 1}); }, {"betas"});
  }
}

TEST_SUITE("clip_grad_norm, on any device") {
  TEST_CASE_RANKS("clipping spans meshes and plain tensors with one collective a mesh", 4) {
    const auto mesh = plane_mesh(world);
    const auto ones = torch::ones({4});
    const Tensors parameters{
        with_gradient_of(distribute_tensor(ones, mesh["dp"], {Shard(0)})),
        with_gradient_of(distribute_tensor(ones, mesh, {Shard(0), Shard(0)})),
        with_gradient_of(distribute_tensor(ones, mesh["tp"], {Replicate()})),
        with_gradient_of(distribute_tensor(torch::ones({1}), line_mesh(world), {Shard(0)})),
        with_gradient_of(torch::ones({3})),
        torch::ones({2}).requires_grad_()};
    auto repeated = parameters;
    repeated.push_back(parameters[1]);
    const CollectiveRecorder recorder;
    assert_close(clip_grad_norm(repeated, 100), torch::tensor(4.F));
    CHECK(recorder.collectives().size() == 2);
    assert_close(parameters[0].grad(), ones, kExact);
    assert_close(clip_grad_norm(parameters, 1), torch::tensor(4.F));
    for (const auto& parameter : std::span(parameters).first(5)) {
      assert_close(parameter.grad(), torch::full(parameter.sizes(), 0.25));
    }
    assert_throws([&] { clip_grad_norm(parameters, 0); }, {"max_norm"});

    const auto part = torch::tensor({0.75F, 1.F});
    const auto partial =
        with_gradient_of(DistributedTensor::from_local(part, mesh, {Partial(), Partial()}));
    assert_close(clip_grad_norm({partial}, 1), torch::tensor(5.F));
    assert_close(partial.grad(), torch::tensor({0.6F, 0.8F}));
  }

  TEST_CASE_RANKS("clipping a Llama equals LibTorch's clipping in one process", 4) {
    for (const auto& dims : all_dims(world)) {
      INFO(describe(dims));
      const auto mesh = dims.build_mesh(world);
      auto [model, reference] = twin_models(tiny_llama());
      models::parallelize(*model, mesh);
      const auto text = Text::random(37, 4, 5);
      backpropagate(*model, text.split_over(mesh));
      backpropagate(*reference, text);
      const double expected = torch::nn::utils::clip_grad_norm_(reference->parameters(), 0.5);
      REQUIRE(expected > 0.5);
      CHECK(clip_grad_norm(model->parameters(), 0.5).item<double>() == doctest::Approx(expected));
      assert_grads_close(*model, *reference, kReordered);
      CHECK(torch::nn::utils::clip_grad_norm_(model->parameters(), 1) == doctest::Approx(0.5));
    }
  }
}

TEST_SUITE("LossScaler, on any device") {
  TEST_CASE_RANKS("loss scaling saves small fp16 gradients and all ranks see an overflow", 2) {
    const auto mesh = line_mesh(world);
    nn::Linear layer(torch::nn::LinearOptions(1, 2).bias(false));
    fully_shard(*layer, mesh);
    LossScaler scaler;
    const auto gradient_norm = [&](const at::Tensor& weights, double scale) {
      layer->zero_grad();
      std::optional<Autocast> autocast(std::in_place, world.device(), at::kHalf);
      const auto output = layer(shard_batch(torch::ones({2, 1}), mesh));
      autocast.reset();
      ((output.to(at::kFloat) * weights.to(world.device())).sum() * scale).backward();
      scaler.unscale(layer->parameters());
      return clip_grad_norm(layer->parameters(), 1e9).item<double>();
    };
    const auto tiny = torch::tensor({0x1p-30F, 0.F});
    CHECK(gradient_norm(tiny, 1) == 0);
    CHECK(gradient_norm(tiny, scaler.scale()) == 0x1p-29);

    // Only the row that rank 1 holds overflows, at scales of 2^16 and 2^15.
    const auto large = torch::tensor({0.F, 2.F});
    int overflows = 0;
    while (scaler.overflowed(gradient_norm(large, scaler.scale()))) {
      ++overflows;
    }
    CHECK(overflows == 2);
    assert_close(layer->weight.grad(), torch::tensor({{0.F}, {4.F}}), kExact);
  }

  TEST_CASE("the loss scale grows after 2000 good steps and never falls below one") {
    LossScaler scaler;
    for (int step = 0; step < 1999; ++step) {
      scaler.overflowed(1);
    }
    CHECK(scaler.scale() == 65536);
    CHECK_FALSE(scaler.overflowed(1));
    CHECK(scaler.scale() == 131072);
    while (scaler.overflowed(NAN)) {
    }
    CHECK(scaler.scale() == 1);
    CHECK_FALSE(LossScaler(false).overflowed(INFINITY));
  }
}

}  // namespace tessera::testing
