#include "support/common.h"
#include "support/draw.h"

namespace tessera::testing {
namespace {

/// Reads and writes its buffers in an order that a seed decides.
struct ScribblerImpl : torch::nn::Module {
  explicit ScribblerImpl(uint64_t seed) : seed(seed) {}

  at::Tensor forward(at::Tensor hidden) {
    Draw draw(seed);
    for (int step = 0; step < 5; ++step) {
      hidden = (layer(hidden) * direction.clone() / (1 + calls.clone())).tanh();
      const at::NoGradGuard no_grad;
      switch (draw.below(6)) {
        case 0:
          calls.add_(1);
          break;
        case 1:  // A step of spectral norm's power iteration.
          direction.copy_(
              F::normalize(layer->weight.mv(direction), F::NormalizeFuncOptions().dim(0)));
          break;
        case 2:
          direction.lerp_(hidden.mean(0), 0.5);
          break;
        case 3:
          direction.slice(0, 1, 3).mul_(-1.5);
          break;
        case 4:
          direction.set_data(direction.flip(0) + 0.25);
          break;
        default:
          norm(hidden);
      }
    }
    return norm(hidden).sin();
  }

  uint64_t seed;
  nn::Linear layer = register_module("layer", nn::Linear(4, 4));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(4));
  at::Tensor direction = register_buffer("direction", torch::randn({4}));
  at::Tensor calls = register_buffer("calls", torch::zeros({}));
};
TESSERA_MODULE(Scribbler);

/// Keeps its count where no snapshot can reach it.
struct DriftingImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input) { return (layer(input) * ++calls).tanh(); }

  nn::Linear layer = register_module("layer", nn::Linear(4, 4));
  int calls = 0;
};
TESSERA_MODULE(Drifting);

}  // namespace

TEST_CASE_RANKS("a module's state and hooks count once, or the step is an error", 2) {
  const auto mesh = line_mesh(world);
  const auto batch = counting({6, 4}).sin().to(at::kDouble);
  const auto rows = [&] { return at::Tensor(shard_batch(batch.to(at::kFloat), mesh)); };
  SUBCASE("whatever a recomputed module writes to its buffers") {
    for (int64_t seed = 0; seed < property_cases(20); ++seed) {
      CAPTURE(seed);
      auto [model, reference] = twins([&] {
        Scribbler made(property_seed() * 1000 + seed);
        made->to(at::kDouble);
        return made;
      });
      parallelize_module(*model, mesh, {{"", Recompute()}});
      for (int step = 0; step < 2; ++step) {
        backward_from(model(model(shard_batch(batch, mesh))));
        backward_from(reference(reference(batch)));
      }
      assert_grads_close(*model, *reference, {1e-7, 1e-8});
      for (const auto& buffer : reference->named_buffers()) {
        assert_close(model->named_buffers()[buffer.key()], *buffer, {1e-7, 1e-8});
      }
    }
  }
  SUBCASE("a second pass that gives other values") {
    Drifting model;
    parallelize_module(*model, mesh, {{"", Recompute()}});
    assert_throws([&] { model(rows()).sum().backward(); }, {"Recompute", "other values"});
  }
  SUBCASE("a hook that a stock holder skips") {
    torch::nn::Linear layer(4, 4);
    register_forward_hook(*layer, [](Tensors& outputs) { outputs[0] = outputs[0] * 2; });
    replicate(*layer, mesh);
    assert_throws([&] { layer(rows()).sum().backward(); }, {"hook", "Hooked"});
  }
  SUBCASE("a Recompute that a stock holder skips, under StrictMode") {
    torch::nn::Linear layer(4, 4);
    parallelize_module(*layer, mesh, {{"", Recompute()}});
    CHECK_NOTHROW(layer(rows()).sum().backward());
    const auto loss = layer(rows()).sum();
    const StrictMode strict;
    assert_throws([&] { loss.backward(); }, {"Recompute"});
  }
}

}  // namespace tessera::testing
