#include <tessera/runtime/support/memory_meter.h>

#include "plans/networks.h"
#include "support/common.h"

namespace tessera::testing {
namespace {

struct StatefulImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input) {
    const auto hidden = norm(up(input)).tanh();
    penalty = hidden.square().mean();
    return down(is_training() ? hidden.sigmoid() : hidden).tanh();
  }

  nn::Linear up = register_module("up", nn::Linear(4, 4));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(4));
  nn::Linear down = register_module("down", nn::Linear(4, 4));
  at::Tensor penalty;
};
TESSERA_MODULE(Stateful);

/// The gradient of an energy, as a force field computes it.
struct ForceImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input) {
    const auto energy = layer(input).tanh().sum();
    const auto force = torch::autograd::grad({energy}, {input}, {}, true, /*create_graph=*/true)[0];
    return is_squashed ? force.tanh() : force;
  }

  bool is_squashed = false;
  nn::Linear layer = register_module("layer", nn::Linear(4, 4));
};
TESSERA_MODULE(Force);

/// Fills a buffer again when the number of rows changes.
struct CachingImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input) {
    if (std::exchange(rows, input.size(0)) != input.size(0)) {
      gains.fill_(1.0 / static_cast<double>(rows));
    }
    return (layer(input) * gains.clone()).tanh();
  }

  nn::Linear layer = register_module("layer", nn::Linear(4, 4));
  at::Tensor gains = register_buffer("gains", torch::zeros({4}));
  int64_t rows = 0;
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

  TEST_CASE_RANKS("each pass is run again with the mode and the statistics that it had", 2) {
    check_recomputed<Stateful>(world, [](Stateful& model, const at::Tensor& batch) {
      const auto first = model(batch);
      const auto second = model(batch * 2);
      model->eval();
      backward_from(first + second + model(batch));
      CHECK_FALSE(model->norm->is_training());
    });
  }

  TEST_CASE_RANKS("a cache stays in step with the member that describes it", 2) {
    check_recomputed<Caching>(world, [](Caching& model, const at::Tensor& batch) {
      const auto first = model(batch).sum();
      (first + model(batch.slice(0, 1)).sum()).backward();
      backward_from(model(batch));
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

  TEST_CASE_RANKS("a pass is run again on the data that set_data has replaced since", 2) {
    check_recomputed<Stateful>(world, [](Stateful& model, const at::Tensor& batch) {
      const auto input = batch.clone();
      const auto output = model(input);
      const auto& weight = model->down->weight;
      const auto doubled = weight.detach() * 2;
      weight.set_data(doubled);
      input.set_data(input.cos());
      backward_from(output);
      assert_close(weight, doubled, kExact);
      assert_close(input, batch.cos(), kExact);
    });
  }

  TEST_CASE_RANKS("a recomputed module may keep a loss, or differentiate inside", 2) {
    check_recomputed<Stateful>(world, [](Stateful& model, const at::Tensor& batch) {
      const auto loss = model(batch).sum();
      loss.backward({}, /*retain_graph=*/true);
      model->penalty.backward();
    });
    check_recomputed<Force>(world, [](Force& model, const at::Tensor& batch) {
      backward_from(model(batch.clone().requires_grad_()));
      model->is_squashed = true;
      backward_from(model(batch.clone().requires_grad_()));
    });
  }

  TEST_CASE_RANKS("a loss that the module keeps holds no activations after backward", 1) {
    Stateful model;
    parallelize_module(*model, line_mesh(world), {{"", Recompute()}});
    const auto batch = counting({1024, 4}).sin().to(world.device());
    const detail::MemoryMeter bytes;
    {
      const auto output = model(batch);
      (output.sum() + model->penalty).backward();
    }
    CHECK(bytes.now() < static_cast<int64_t>(batch.nbytes()));
    assert_throws([&] { model->penalty.backward(); }, {"Recompute", "retain its graph"});
  }
}

}  // namespace tessera::testing
