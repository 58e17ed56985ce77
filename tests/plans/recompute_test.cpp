#include "plans/networks.h"
#include "support/common.h"

namespace tessera::testing {
namespace {

struct StatefulImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input) {
    const auto hidden = (norm(up(input)) + shift.sum()).tanh();
    penalty = hidden.square().mean();
    return down(is_training() ? hidden.sigmoid() : hidden).tanh();
  }

  nn::Linear up = register_module("up", nn::Linear(4, 4));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(4));
  nn::Linear down = register_module("down", nn::Linear(4, 4));
  at::Tensor shift = register_buffer("shift", torch::zeros({1}));
  at::Tensor penalty;
};
TESSERA_MODULE(Stateful);

/// The gradient of an energy, as a force field computes it.
struct ForceImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input) {
    const auto energy = layer(input).tanh().sum();
    return torch::autograd::grad({energy}, {input}, {}, true, /*create_graph=*/true)[0];
  }

  nn::Linear layer = register_module("layer", nn::Linear(4, 4));
};
TESSERA_MODULE(Force);

/// Fills a buffer in its first pass, and counts its passes in another.
struct CachingImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input) {
    if (!std::exchange(is_filled, true)) {
      gains.fill_(0.5);
    }
    const auto hidden = (layer(input) * gains.clone() + passes).tanh();
    passes.add_(1);
    return hidden;
  }

  nn::Linear layer = register_module("layer", nn::Linear(4, 4));
  at::Tensor gains = register_buffer("gains", torch::zeros({4}));
  at::Tensor passes = register_buffer("passes", torch::zeros({4}));
  bool is_filled = false;
};
TESSERA_MODULE(Caching);

/// Runs `program` on a recomputed module and on a plain one, and compares what it leaves in them.
template <typename Holder>
void check_recomputed(const World& world,
                      const std::function<void(Holder&, const at::Tensor&)>& program) {
  constexpr Tolerance kTolerance{1e-5, 1e-5};
  const auto mesh = line_mesh(world);
  auto [model, reference] = twins([] { return Holder(); });
  parallelize_module(*model, mesh, {{"", Recompute()}});
  const auto batch = counting({4, 4}).sin();
  program(model, shard_batch(batch, mesh));
  program(reference, batch);
  assert_grads_close(*model, *reference, kTolerance);
  for (const auto& buffer : reference->named_buffers()) {
    assert_close(model->named_buffers()[buffer.key()], *buffer, kTolerance);
  }
}

}  // namespace

TEST_SUITE("recomputation, on any device") {
  TEST_CASE_RANKS("Recompute runs a module again and notices when that cannot be right", 2) {
    const auto mesh = line_mesh(world);
    auto [model, reference] = twins([] { return Mlp(4, 5, 4); });
    int calls = 0;
    bool squares = false;
    model->between = [&, inner = model->between](const at::Tensor& hidden) {
      ++calls;
      return inner(squares ? hidden.square() : hidden);
    };
    auto plan = column_then_row();
    plan.emplace_back("", Recompute());
    parallelize_module(*model, mesh, plan);
    check_against(model, reference, torch::randn({3, 4}));
    CHECK(calls == 2);

    const auto input = torch::randn({3, 4}, world.device());
    const auto stale = model(input).sum();
    input.add_(1);
    assert_throws([&] { stale.backward(); }, {"Recompute", "changed in place"});
    const auto before_step = model(input).sum();
    torch::optim::SGD(model->parameters(), 0.1).step();
    assert_throws([&] { before_step.backward(); }, {"Recompute", "changed in place"});
    const auto diverging = model(input).sum();
    squares = true;
    assert_throws([&] { diverging.backward(); }, {"Recompute", "same path"});
  }

  TEST_CASE_RANKS("each pass is run again with the mode and the buffers that it had", 2) {
    check_recomputed<Stateful>(world, [](Stateful& model, const at::Tensor& batch) {
      const auto first = model(batch);
      model->shift.add_(0.5);
      const auto second = model(batch * 2);
      model->eval();
      backward_from(first + second + model(batch));
      CHECK_FALSE(model->norm->is_training());
    });
    check_recomputed<Caching>(world, [](Caching& model, const at::Tensor& batch) {
      const auto first = model(batch);
      backward_from(first + model(batch));
    });
  }

  TEST_CASE_RANKS("parameters may be unfrozen between forward and backward", 2) {
    check_recomputed<Stateful>(world, [](Stateful& model, const at::Tensor& batch) {
      model->down->weight.requires_grad_(false);
      const auto output = model(batch);
      model->down->weight.requires_grad_(true);
      backward_from(output);
      CHECK(model->down->weight.requires_grad());
    });
  }

  TEST_CASE_RANKS("a recomputed module may keep a loss, or differentiate inside", 2) {
    check_recomputed<Stateful>(world, [](Stateful& model, const at::Tensor& batch) {
      model(batch).sum().backward({}, /*retain_graph=*/true);
      model->penalty.backward();
    });
    check_recomputed<Force>(world, [](Force& model, const at::Tensor& batch) {
      backward_from(model(batch.clone().requires_grad_()));
    });
  }

  TEST_CASE_RANKS("a replaced parameter and a changed large buffer stop backward", 2) {
    Stateful model;
    model->shift.set_data(torch::zeros({1 << 17}));
    parallelize_module(*model, line_mesh(world), {{"", Recompute()}});
    const auto batch = counting({4, 4}).sin().to(world.device());
    const auto before_replacement = model(batch).sum();
    model->up->weight.set_data(model->up->weight.detach() * 2);
    assert_throws([&] { before_replacement.backward(); }, {"Recompute", "changed in place"});
    const auto before_write = model(batch).sum();
    model->shift.add_(1);
    assert_throws([&] { before_write.backward(); }, {"Recompute", "buffer"});
  }
}

}  // namespace tessera::testing
