#include <future>

#include "support/common.h"

namespace tessera::testing {
namespace {

struct StopGradient : torch::autograd::Function<StopGradient> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/,
                            const at::Tensor& input) {
    return input.clone();
  }
  static Tensors backward(torch::autograd::AutogradContext* /*context*/,
                          const Tensors& /*gradients*/) {
    return {at::Tensor()};
  }
};

struct Cube : torch::autograd::Function<Cube> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input) {
    context->save_for_backward({input});
    return input.pow(3);
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    return {gradients[0] * 3 * context->get_saved_variables()[0].square()};
  }
};

Tensors factor_pair() {
  return {counting({3, 4}).sin().requires_grad_(), counting({4, 5}).cos().requires_grad_()};
}

}  // namespace

TEST_SUITE_BEGIN("autograd");

TEST_CASE_RANKS("hooks, custom functions and gradients of gradients equal one process", 2) {
  const auto mesh = line_mesh(world);
  const auto check = [&](const Computation& computation) {
    return check_rule(computation, factor_pair(), mesh, {1e-4, 1e-5});
  };
  const auto hooked = [](const Tensors& x) {
    auto product = x[0].mm(x[1]);
    product.register_hook(
        [](const at::Tensor& gradient) { return gradient / (gradient.norm() + 1); });
    return Tensors{product.tanh()};
  };
  CHECK_EQ(check(hooked), std::string());
  CHECK_EQ(check([](const Tensors& x) { return Tensors{Cube::apply(x[0].mm(x[1]))}; }),
           std::string());

  const auto penalty = [&](const Tensors& x) {
    auto hidden = x[0].mm(x[1]);
    if (is_distributed_tensor(hidden)) {
      const auto part = DistributedTensor(hidden).redistribute({Shard(1)}).to_local();
      hidden = DistributedTensor::from_local(part.sin(), mesh, {Shard(1)}).full_tensor();
    } else {
      hidden = hidden.sin();
    }
    return torch::autograd::grad({hidden.softmax(1).square().sum()}, x, {}, true,
                                 /*create_graph=*/true);
  };
  CHECK_EQ(check(penalty), std::string());

  const auto leaf = ones({4}, mesh, {Shard(0)}, at::requires_grad());
  const auto saved = leaf.exp();
  saved.slice(0, 0, 1).zero_();
  assert_throws([&] { saved.sum().backward(); }, {"modified by an inplace operation"});
}

TEST_CASE_RANKS("no_grad, inference mode and a second thread equal one process", 2) {
  const auto mesh = line_mesh(world);
  const auto program = [](const Tensors& x) {
    auto product = at::linear(x[0], x[1].t());
    product.select(0, 1).mul_(3);
    product.slice(1, 0, 5, 2).add_(1);
    return Tensors{at::max_pool1d(product.softmax(0), 2).reshape({-1}), x[0].slice(0, 0, 3, 2)};
  };
  const auto without_history = [&](const Tensors& x) {
    const at::NoGradGuard no_grad;
    auto results = program(x);
    CHECK_FALSE(results[0].requires_grad());
    return Tensors{results[0]};
  };
  CHECK_EQ(check_rule(without_history, factor_pair(), mesh), std::string());

  const auto inferring = [&](const Tensors& x) {
    const c10::InferenceMode inference;
    const auto results = program(x);
    CHECK(results[0].is_inference());
    CHECK_FALSE(results[1].is_inference());
    return Tensors{results[0], results[1].clone(), full_tensor(results[0])};
  };
  CHECK_EQ(check_rule(inferring, factor_pair(), mesh), std::string());

  at::Tensor made_inside;
  {
    const c10::InferenceMode inference;
    made_inside = distribute_tensor(counting({3, 2}), mesh, {Shard(0)}).redistribute({Shard(1)});
    CHECK((made_inside.is_inference() && local_part(made_inside).is_inference()));
  }
  assert_close(made_inside.t() * 2, counting({3, 2}).t() * 2, kExact);
  assert_close(made_inside.slice(1, 0, 2, 2), counting({3, 2}).slice(1, 0, 2, 2), kExact);

  // Each call has a new thread, whose autograd settings are the defaults.
  const auto on_a_thread = [&](const Tensors& x) {
    return std::async(std::launch::async, program, x).get();
  };
  CHECK_EQ(check_rule(on_a_thread, factor_pair(), mesh), std::string());
  CHECK_EQ(std::async(std::launch::async, [&] { return check_rule(program, factor_pair(), mesh); })
               .get(),
           std::string());
}

TEST_CASE_RANKS("autocast computes in bf16, and never on weights from before sharding", 2) {
  const auto mesh = line_mesh(world);
  const auto mixed = [](const Tensors& x) {
    const Autocast autocast(at::kCPU, at::kBFloat16);
    const auto heads = x[0].matmul(x[1]).view({2, 2, 3, 4});
    const auto result = at::scaled_dot_product_attention(heads, heads, heads);
    CHECK((result.scalar_type() == at::kBFloat16));
    return Tensors{result};
  };
  const Tensors inputs{at::randn({2, 6, 4}).requires_grad_(), at::randn({4, 4})};
  const Tensors by_batch{distribute_tensor(inputs[0], mesh, {Shard(0)}), inputs[1]};
  CHECK_EQ(compare_with_unsharded(mixed, inputs, by_batch, kExact), std::string());

  const auto [layer, reference] = twins([] { return nn::Linear(4, 6); });
  const auto input = at::randn({3, 4});
  const auto run = [&](const nn::Linear& module) { return module(input); };
  {
    const Autocast autocast(at::kCPU, at::kBFloat16);
    run(layer);
    parallelize_module(*layer.ptr(), mesh, {{"", ColwiseParallel()}});
    const auto output = run(layer);
    CHECK_EQ(placements_of(output), Placements{Shard(1)});
    backward_from(output);
    backward_from(run(reference));
  }
  assert_grads_close(*layer, *reference);
}

TEST_CASE_RANKS("a gradient that is missing does not turn into zeros", 2) {
  const auto mesh = line_mesh(world);
  for (const bool shards : {false, true}) {
    nn::Linear layer(4, 6);
    shards ? void(fully_shard(*layer, mesh))
           : parallelize_module(*layer.ptr(), mesh, {{"", RowwiseParallel()}});
    const auto hidden = fused::rms_norm(layer(at::randn({4, 4})), at::ones({6}), 0.1);
    const auto heads = fused::swiglu(hidden, hidden).view({1, 4, 1, 6});
    const auto turned = fused::rotate(heads, at::ones({4, 3}), at::ones({4, 3}));
    const auto total = DistributedTensor(turned).redistribute({Shard(1)}).sum();
    StopGradient::apply(total).backward();
    CHECK_FALSE(layer->weight.grad().defined());
  }
}

TEST_CASE_RANKS("a graph that saves no tensor may be used twice", 2) {
  const at::Tensor leaf = ones({4, 3}, line_mesh(world), {Shard(0)}).requires_grad_();
  const auto loss = leaf.mean(0).sum();
  loss.backward();
  loss.backward();
  assert_close(leaf.grad(), at::full({4, 3}, 0.5), kExact);
}

TEST_CASE_RANKS("a gradient of zeros that has no memory is moved like any other", 2) {
  const auto leaf = counting({4, 3}).requires_grad_();
  distribute_tensor(leaf, line_mesh(world), {Shard(0)}).to_local().sgn().sum().backward();
  assert_close(leaf.grad(), at::zeros({4, 3}), kExact);
}

TEST_SUITE_END();

}  // namespace tessera::testing
