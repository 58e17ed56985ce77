// The work that a step gives a GPU. Only the simulation can count it.

#include <tessera/training/run/learner.h>

#include "simulated_gpu/simulation.h"
#include "support/training_step.h"

namespace tessera::testing {
namespace {

/// Empty unless the world is on a simulated GPU.
std::optional<int64_t> device_ops_of([[maybe_unused]] const World& world,
                                     const std::function<void()>& work) {
#ifdef TESSERA_CAN_SIMULATE_GPUS
  if (world.device().is_cuda()) {
    const int64_t before = simulated_gpu::count_device_ops();
    work();
    return simulated_gpu::count_device_ops() - before;
  }
#endif
  work();
  return std::nullopt;
}

void backpropagate_in_bf16(models::LanguageModelImpl& model, const Text& text) {
  model.zero_grad();
  at::Tensor loss;
  {
    const Autocast autocast(device_of(model), at::kBFloat16);
    loss = loss_of(model, text);
  }
  loss.backward();
}

}  // namespace

TEST_SUITE("what differs by device, on any device") {
  TEST_CASE_RANKS("a Llama block takes at most 55 device ops, and a dropout 2", 1) {
    const auto text = Text::random(37, 4, 6);
    const auto mesh = ParallelDims{}.build_mesh(world);
    const auto count_pass = [&](int64_t blocks, bool has_copies) {
      auto config = tiny_llama();
      config.num_hidden_layers = blocks;
      auto model = models::build(config);
      models::parallelize(*model, mesh);
      optim::AdamW optimizer(*model);
      detail::WeightCopies copies(at::kBFloat16);
      const auto lent = has_copies ? copies.lend(model->parameters()) : nullptr;
      backpropagate_in_bf16(*model, text);
      optimizer.step_with({.copies = &copies});
      return device_ops_of(world, [&] { backpropagate_in_bf16(*model, text); });
    };
    for (const bool has_copies : {false, true}) {
      if (const auto one = count_pass(1, has_copies)) {
        CHECK(count_pass(2, has_copies).value() - *one <= (has_copies ? 48 : 55));
      }
    }
    const at::Tensor rows = shard_batch(torch::ones({4, 50}), line_mesh(world)).requires_grad_();
    const auto upstream = at::ones_like(rows);
    at::Tensor dropped;
    at::Tensor gradient;
    const auto ops = device_ops_of(world, [&] {
      dropped = at::dropout(rows, 0.5, /*train=*/true);
      gradient = torch::autograd::grad({dropped}, {rows}, {upstream})[0];
    });
    assert_close(gradient, dropped, kExact);
    if (ops) {
      CHECK(*ops == 2);
    }
  }

  TEST_CASE_RANKS("an update that clips and writes copies gives the steps of a plain one", 1, 2) {
    const auto mesh = ParallelDims{.tp = world.size()}.build_mesh(world);
    auto [model, reference] = twin_models(tiny_llama());
    models::parallelize(*model, mesh);
    models::parallelize(*reference, mesh);
    optim::AdamW optimizer(*model, {.lr = 0.05, .eps = 1e-2});
    optim::AdamW expected(*reference, {.lr = 0.05, .eps = 1e-2});
    detail::WeightCopies copies(at::kBFloat16);
    for (int step = 0; step < 4; ++step) {
      const auto text = Text::random(37, 4, 6);
      const auto lent = copies.lend(model->parameters());
      // The copies are then out of date, and must not be used.
      if (const at::NoGradGuard no_grad; step == 2) {
        for (const auto& each : {model, reference}) {
          for (const auto& parameter : each->parameters()) {
            parameter.mul_(0.5);
          }
        }
      }
      backpropagate_in_bf16(*model, text);
      backpropagate_in_bf16(*reference, text);
      optimizer.step_with({at::full({}, 0.25, world.device()), &copies});
      for (const auto& parameter : reference->parameters()) {
        parameter.grad().mul_(0.25);
      }
      expected.step();
      assert_params_equal(*model, *reference);
    }
  }

  TEST_CASE_RANKS("a fused residual sum and norm equals its two steps in every layout", 2) {
    const auto leaf = [&](at::IntArrayRef sizes) {
      return torch::randn(sizes).to(world.device()).requires_grad_();
    };
    const Tensors leaves{leaf({3, 5, 4}), leaf({3, 5, 4}), leaf({4})};
    const auto outcome = [&](const at::Tensor& result) {
      auto all =
          torch::autograd::grad({result.sin().sum()}, leaves, {}, {}, false, /*allow_unused=*/true);
      std::erase_if(all, [](const at::Tensor& gradient) { return !gradient.defined(); });
      std::ranges::transform(all, all.begin(), [](const at::Tensor& gradient) {
        return full_tensor(gradient).flatten();
      });
      return at::cat(all);
    };
    for (const auto& placement : Placements{Replicate(), Shard(0), Shard(1), Shard(2)}) {
      // Backward may come from the sum, from the norm, or from both.
      for (const int used : {0, 1, 2}) {
        const auto pick = [&](const at::Tensor& sum, const at::Tensor& normed) {
          return used == 0 ? sum : used == 1 ? normed : sum * normed;
        };
        const auto [sum, normed] =
            fused::add_rms_norm(distribute_tensor(leaves[0], line_mesh(world), {placement}),
                                leaves[1], leaves[2], 0.1, at::kFloat);
        const auto plain = leaves[0] + leaves[1];
        assert_close(outcome(pick(sum, normed)),
                     outcome(pick(plain, at::rms_norm(plain, {4}, leaves[2], 0.1))), kReordered);
      }
    }
  }

  TEST_CASE_RANKS("under bf16, tensor parallelism sends half of fp32's bytes", 2) {
    auto model = models::build(tiny_llama());
    models::parallelize(*model, ParallelDims{.tp = 2}.build_mesh(world));
    const auto text = Text::random(37, 4, 6);
    const auto bytes_of = [&](auto pass) {
      const CollectiveRecorder recorder;
      pass(*model, text);
      int64_t bytes = 0;
      for (const auto& record : recorder.collectives()) {
        bytes += record.module.starts_with("model.layers.") && record.op != "gradient sync"
                     ? record.bytes
                     : 0;
      }
      return bytes;
    };
    const int64_t wide = bytes_of(backpropagate);
    CHECK(wide > 0);
    CHECK(2 * bytes_of(backpropagate_in_bf16) == wide);
  }
}

}  // namespace tessera::testing
