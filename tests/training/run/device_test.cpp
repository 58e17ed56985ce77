// These follow the world's device, and compare it with one CPU process.

#include <tessera/runtime/kernels/random_field.h>
#include <tessera/training/run/learner.h>

#include "simulated_gpu/simulation.h"
#include "support/common.h"
#include "support/metrics.h"
#include "support/training_step.h"

#ifdef USE_C10D_NCCL
#include <c10/cuda/CUDAFunctions.h>
#endif

namespace tessera::testing {
namespace {

/// Makes it an error for the host to wait for a GPU.
void forbid_stalls([[maybe_unused]] bool forbids) {
#ifdef USE_C10D_NCCL
  using Mode = c10::cuda::SyncDebugMode;
  c10::cuda::warning_state().set_sync_debug_mode(forbids ? Mode::L_ERROR : Mode::L_DISABLED);
#elif defined(TESSERA_CAN_SIMULATE_GPUS)
  simulated_gpu::forbid_stalls(forbids);
#endif
}

void check_training(const World& world, const ParallelDims& dims, bool offloads) {
  INFO(describe(dims), offloads ? ", offloaded" : "");
  const auto mesh = dims.build_mesh(world);
  auto [model, reference] = twin_models(tiny_llama());
  models::parallelize(*model, mesh, {.offload = offloads});
  // A large epsilon, or Adam would magnify the rounding of gradients that are near zero.
  optim::AdamW optimizer(*model, {.eps = 1e-2});
  optim::AdamW expected(*reference, {.eps = 1e-2});
  for (int step = 0; step < 3; ++step) {
    const std::array texts{Text::random(37, 4, 6), Text::random(37, 4, 5)};
    // Gloo and offloading copy to the host, and the first step checks its inputs there.
    forbid_stalls(step > 0 && !offloads && world.backend() != "gloo");
    for (const auto& text : texts) {
      backpropagate(*model, text.split_over(mesh));
    }
    const auto norm = clip_grad_norm(model->parameters(), 0.5);
    optimizer.step();
    forbid_stalls(false);
    for (const auto& text : texts) {
      backpropagate(*reference, text);
    }
    assert_close(norm, clip_grad_norm(reference->parameters(), 0.5), kReordered);
    assert_grads_close(*model, *reference, kReordered);
    expected.step();
    optimizer.zero_grad();
    expected.zero_grad();
  }
  assert_params_equal(*model, *reference, kReordered);
  for (const auto& parameter : model->parameters()) {
    CHECK(parameter.device() == world.device());
    CHECK(local_part(parameter).device() == (offloads ? at::kCPU : world.device()));
  }
}

/// The stages of the trainer's step, without its reading of the loss.
void check_step_never_waits(const World& world, const TrainOptions& options) {
  detail::Learner learner(world, options);
  auto& pipeline = learner.pipelined.pipeline;
  for (int step = 0; step < 2; ++step) {
    const auto text = Text::random(37, options.batch, 6);
    // The first step compares its inputs on the host.
    forbid_stalls(step > 0 && world.backend() != "gloo");
    const auto loss = pipeline.forward_backward(
        text.tokens, text.targets,
        [](const auto& logits, const auto& targets) { return cross_entropy(logits, targets); });
    const auto norm = clip_grad_norm(pipeline, 1);
    learner.update(0.01);
    forbid_stalls(false);
    CHECK(std::isfinite((loss + norm).item<double>()));
  }
}

}  // namespace

TEST_SUITE("what differs by device, on any device") {
  TEST_CASE_RANKS("steps on the device equal the CPU's, offloaded or not", 1, 2, 4) {
    for (const auto& dims : all_dims(world)) {
      check_training(world, dims, /*offloads=*/false);
      if (dims.dp_shard > 1) {
        check_training(world, dims, /*offloads=*/true);
      }
    }
    const auto alone = ParallelDims{.tp = world.size()}.build_mesh(world);
    assert_throws(
        [&] { models::parallelize(*models::llama(tiny_llama()), alone, {.offload = true}); },
        {"offload needs two ranks"});
  }

  TEST_CASE_RANKS("no step makes the host wait, and recomputation may follow a plain one", 1, 2) {
    const TemporaryFolder folder(world);
    auto llama = tiny_llama();
    llama.attention_dropout = 0.1;
    const std::array<models::ModelConfig, 3> configs{
        llama, tiny_motif(),
        models::Gpt2Config{.vocab_size = 37, .n_embd = 16, .n_layer = 2, .n_head = 2}};
    for (const auto& config : configs) {
      const auto model = folder / fmt::format("{}-{}.json", &config - configs.data(), world.rank());
      write_file(model, models::config_json(config));
      for (auto options : std::vector<TrainOptions>{
               {.dims = {.dp_replicate = world.size()}},
               {.dims = {.dp_shard = world.size()},
                .plan = {.recompute = models::RecomputeMode::Block}},
               {.dims = {.tp = world.size()},
                .plan = {.recompute = models::RecomputeMode::Gather},
                .dtype = at::kBFloat16},
               {.micro_batches = 2, .stages = {.pp = world.size()}, .dtype = at::kHalf}}) {
        INFO("model ", &config - configs.data(), ", ", describe(options.dims));
        options.model = model;
        options.optimizer = config.as<models::MotifConfig>() != nullptr ? OptimizerKind::Muon
                                                                        : OptimizerKind::AdamW;
        check_step_never_waits(world, options);
      }
    }
  }

  TEST_CASE_RANKS("the trainer evaluates, resumes and exports as it does on the CPU", 2) {
    const TemporaryFolder folder(world);
    const auto text = folder / "text.txt";
    if (world.rank() == 0) {
      write_file(text, fmt::format("{}", fmt::join(std::views::iota(0, 500), " ")));
    }
    world.barrier();
    TrainOptions options{.data = text,
                         .steps = 3,
                         .batch = 4,
                         .sequence_length = 16,
                         .dims = {.tp = 2},
                         .eval_data = text,
                         .eval_batches = 1,
                         .metrics = folder / "host.jsonl"};
    train(World::from_environment({.device = at::kCPU, .threads = 1}), options);
    options.metrics = folder / "device.jsonl";
    options.checkpoint = folder / "checkpoints";
    options.steps = 2;
    train(world, options);
    options.steps = 3;
    options.dims = {.dp_shard = 2};
    options.export_folder = folder / "exported";
    train(world, options);
    world.barrier();
    const auto found = [&](const char* name) {
      return Metrics::read(options.metrics).column(name);
    };
    const auto expected = [&](const char* name) {
      return Metrics::read(folder / "host.jsonl").column(name);
    };
    assert_close(at::tensor(found("loss")), at::tensor(expected("loss")), kReordered);
    CHECK(found("eval_loss").back() == doctest::Approx(expected("eval_loss").at(0)).epsilon(1e-4));
    CHECK(found("peak_gpu_mb").size() == (world.device().is_cuda() ? 3U : 0U));
    const auto mesh = options.dims.build_mesh(world);
    CHECK(device_of(*models::load(options.export_folder, mesh)) == world.device());
  }

  TEST_CASE_RANKS("a part that one rank has left on the host is not mixed with NCCL's", 2) {
    const auto part = at::ones({1, 4}, world.rank() == 0 ? world.device() : at::kCPU);
    const auto gather = [&] {
      return DistributedTensor::from_local(part, line_mesh(world), {Shard(0)}).full_tensor();
    };
    if (world.device().is_cuda() && world.backend() != "gloo") {
      assert_throws(gather, {"ranks disagree", "on the GPU"});
    } else {
      assert_close(gather(), at::ones({2, 4}), kExact);
    }
  }

  TEST_CASE_RANKS("masked attention of any length runs where a rank has no row", 2) {
    const auto values = torch::randn({1, 2, 5, 8}).requires_grad_();
    const auto mask = counting({1, 1, 5, 5}).remainder(3).gt(0);
    const auto mesh = line_mesh(world);
    const auto rows = shard_batch(values.detach(), mesh).requires_grad_();
    const auto output = at::scaled_dot_product_attention(rows, rows, rows, shard_batch(mask, mesh));
    const auto expected = at::scaled_dot_product_attention(values, values, values, mask);
    backward_from(output);
    backward_from(expected);
    assert_close(output, expected, kReordered);
    assert_close(rows.grad(), values.grad(), kReordered);
  }

  TEST_CASE_RANKS("a frequent token's gradient in a bf16 table is summed in fp32", 2) {
    const auto options = at::dtype(at::kBFloat16).device(world.device());
    const at::Tensor table = zeros({4, 2}, line_mesh(world), {Shard(0)}, options).requires_grad_();
    at::embedding(table, at::zeros({1024}, options.dtype(at::kLong))).sum().backward();
    // In bf16, 256 + 1 is 256.
    CHECK(full_tensor(table.grad())[0][0].item<float>() == 1024);
  }

  TEST_CASE_RANKS("log_sigmoid has a gradient, though CUDA leaves its buffer empty", 2) {
    const auto values = torch::randn({4, 3}).to(world.device());
    const at::Tensor columns = distribute_tensor(values.t(), line_mesh(world), {Shard(1)});
    at::log_sigmoid(columns.requires_grad_()).sum().backward();
    assert_close(columns.grad(), (-values.t()).sigmoid());
  }

  TEST_CASE_RANKS("random values that are made by ops on the device are the host's", 1) {
    const detail::Sizes sizes{5, 3, 8};
    const detail::Region region{{{1, 2}, {3, 5}}, {{0, 3}}, {{1, 4}, {7, 8}}};
    const auto uniform = detail::Quantile::of([](const auto& level) { return level; });
    const auto normal = detail::normal_quantile(1, 2);
    for (const int64_t offset : {int64_t{0}, (int64_t{1} << 40) + 1}) {
      for (const auto* quantile : {&uniform, &normal}) {
        const uint64_t key = 0xfedcba9876543210;
        const auto expected = at::empty({3, 3, 4}, at::kDouble);
        const auto made =
            at::empty({4, 3, 3}, at::dtype(at::kDouble).device(world.device())).transpose(0, 2);
        detail::fill_random(expected, region, sizes, key, offset, *quantile);
        detail::fill_random_by_ops(made, region, sizes, key, offset, *quantile);
        assert_close(made, expected, quantile == &uniform ? kExact : Tolerance{1e-12, 1e-12});
      }
    }
  }
}

}  // namespace tessera::testing
