#include <tessera/runtime/support/memory_meter.h>
#include <tessera/training/run/learner.h>
#include <tessera/training/run/stages.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

using Counts = std::vector<int64_t>;

constexpr int64_t kRows = 6;

/// Four blocks with dropout and a tied head, in a config file that all ranks can read.
struct SmallModels {
  explicit SmallModels(const World& world) : folder(world) {
    auto config = tiny_llama();
    config.num_hidden_layers = 4;
    config.attention_dropout = 0.2;
    config.tie_word_embeddings = true;
    models::MotifConfig paired{config};
    paired.num_key_value_heads = 4;
    paired.tie_word_embeddings = false;
    const models::Gpt2Config rows{.vocab_size = 37,
                                  .n_embd = 12,
                                  .n_layer = 4,
                                  .n_head = 3,
                                  .n_positions = 8,
                                  .initializer_range = 0.2};
    if (world.rank() == 0) {
      write_file(llama, models::config_json(config));
      write_file(motif, models::config_json(paired));
      write_file(gpt2, models::config_json(rows));
    }
    world.barrier();
  }

  TemporaryFolder folder;
  fs::path llama = folder / "llama.json";
  fs::path motif = folder / "motif.json";
  fs::path gpt2 = folder / "gpt2.json";
};

/// Lengths change from step to step, and rows have unequal numbers of targets.
TokenBatch batch_of_step(int64_t step) {
  const auto tokens =
      torch::randint(37, {kRows, 4 + step % 2 * 2}, at::detail::createCPUGenerator(step));
  auto targets = tokens.slice(1, 1).clone();
  targets[0].slice(0, 1).fill_(-100);
  return {tokens.slice(1, 0, -1), targets};
}

using History = std::vector<double>;

History run_steps(detail::Learner& learner, int64_t first, int64_t last) {
  History history;
  for (int64_t step = first; step <= last; ++step) {
    const auto [loss, norm] = learner.differentiate(batch_of_step(step), step);
    learner.update(0.01);
    history.insert(history.end(), {loss, norm});
  }
  return history;
}

/// The model's own forward pass on the whole batch, in this process alone.
History one_process(const World& world, const TrainOptions& options) {
  const DeviceMesh alone(world, {{"dp_replicate", 1}, {"dp_shard", 1}, {"tp", 1}}, {world.rank()});
  manual_seed(3);
  auto model = models::load(options.model, alone);
  std::unique_ptr<optim::Optimizer> optimizer;
  auto* decoder = model->as<models::DecoderImpl>();
  const bool is_muon = options.optimizer == OptimizerKind::Muon;
  if (is_muon) {
    optimizer =
        std::make_unique<optim::Muon>(*model, optim::MuonOptions{.lr = 0.01, .weight_decay = 0});
    decoder->tracks_qk_logits = true;
  } else {
    optimizer = std::make_unique<optim::SGD>(*model, optim::SgdOptions{.lr = 0.01});
  }
  History history;
  for (int64_t step = 1; step <= 3; ++step) {
    const RandomStream stream("step", step);
    const auto batch = batch_of_step(step);
    const auto loss = [&] {
      const Autocast autocast(world.device(), options.dtype);
      return cross_entropy(model(shard_batch(batch.inputs, alone)),
                           shard_batch(batch.targets, alone));
    }();
    optimizer->zero_grad();
    loss.backward();
    history.insert(history.end(),
                   {loss.item<double>(), clip_grad_norm(model->parameters(), 1).item<double>()});
    optimizer->step();
    if (is_muon) {
      optim::qk_clip(*decoder, options.qk_clip);
    }
  }
  return history;
}

void assert_equals_one_process(const World& world, const TrainOptions& options,
                               double relative = 1e-5) {
  CAPTURE(options.model.filename().string());
  manual_seed(3);
  detail::Learner learner(world, options);
  assert_close(at::tensor(run_steps(learner, 1, 3)), at::tensor(one_process(world, options)),
               {relative, 0});
}

TrainOptions job(const fs::path& model, StageOptions stages, ParallelDims dims = {}) {
  return {.model = model,
          .batch = kRows,
          .micro_batches = 3,
          .dims = dims,
          .stages = std::move(stages),
          .optimizer = OptimizerKind::Sgd};
}

TEST_SUITE_BEGIN("language models in stages, on any device");

TEST_CASE_RANKS("every schedule gives one process's loss and norm, with dropout and tied weights",
                2) {
  const SmallModels configs(world);
  for (const auto& model : {configs.llama, configs.motif, configs.gpt2}) {
    for (const auto kind : {ScheduleKind::GPipe, ScheduleKind::OneFOneB, ScheduleKind::Interleaved,
                            ScheduleKind::ZeroBubble, ScheduleKind::ZeroBubbleV}) {
      assert_equals_one_process(world, job(model, {.pp = 2, .schedule = kind}));
    }
    assert_equals_one_process(world, job(model, {.pp = 2, .recompute_output = true}));
  }
  // One micro-batch, since several would round differently in 8 bits of mantissa.
  auto options = job(configs.llama, {.pp = 2});
  options.dtype = at::kBFloat16;
  options.micro_batches = 1;
  assert_equals_one_process(world, options);
  options.stages.schedule = ScheduleKind::ZeroBubbleV;
  assert_equals_one_process(world, options);
}

TEST_SUITE("stages of unequal degree, on any device and over gloo too") {
  TEST_CASE_RANKS("pipelines [[2,1],[1]] with unequal batches equal one process", 4) {
    const SmallModels configs(world);
    for (const auto& model : {configs.llama, configs.gpt2}) {
      assert_equals_one_process(
          world, job(model, {.tp = {{2, 1}, {1}}, .blocks = {{3, 1}, {4}}, .batches = {4, 2}}));
    }
    assert_equals_one_process(world, job(configs.gpt2, {.tp = {{1, 3}}}));
  }
}

TEST_CASE_RANKS("degree 2 beside degree 3, on ranks in any order, equals one process", 5) {
  const SmallModels configs(world);
  const StageOptions beside{.tp = {{2}, {3}},
                            .ranks = {{{4, 1}}, {{0, 3, 2}}},
                            .batches = {1, 5},
                            .micro_batches = {1, 2}};
  for (const auto& model : {configs.llama, configs.motif, configs.gpt2}) {
    assert_equals_one_process(world, job(model, beside));
    assert_equals_one_process(world, job(model, {.tp = {{3, 2}}}));
  }
  // Muon rounds its direction to bf16, which magnifies the order of sums.
  auto options = job(configs.motif, beside);
  options.optimizer = OptimizerKind::Muon;
  options.qk_clip = 0.5;
  assert_equals_one_process(world, options, 0x1p-8);
}

TEST_CASE_RANKS("pp 2 x dp_shard 2 x tp 2, and [[4,2],[2]], equal one process", 8) {
  const SmallModels configs(world);
  auto options = job(configs.llama, {.pp = 2}, {.dp_shard = 2, .tp = 2});
  assert_equals_one_process(world, options);
  options.plan.recompute = models::RecomputeMode::Block;
  options.stages.schedule = ScheduleKind::Interleaved;
  assert_equals_one_process(world, options);
  options.stages.schedule = ScheduleKind::ZeroBubbleV;
  assert_equals_one_process(world, options);
  options = job(configs.gpt2, {.pp = 2, .schedule = ScheduleKind::ZeroBubble},
                {.dp_replicate = 2, .tp = 2});
  options.plan.recompute = models::RecomputeMode::Gather;
  assert_equals_one_process(world, options);
  options = job(configs.gpt2, {.pp = 2}, {.dp_replicate = 2, .tp = 2});
  options.plan.recompute = models::RecomputeMode::Gather;
  assert_equals_one_process(world, options);
  assert_equals_one_process(world, job(configs.llama, {.tp = {{4, 2}, {2}}, .batches = {4, 2}}));
}

TEST_CASE_RANKS("a checkpoint and an export move between even and unequal layouts", 4) {
  const SmallModels configs(world);
  std::array jobs{job(configs.llama, {.pp = 2}, {.dp_shard = 2}),
                  job(configs.llama, {.tp = {{2, 1}, {1}}, .batches = {4, 2}}),
                  job(configs.llama, {}, {.dp_shard = 2, .tp = 2}),
                  job(configs.llama, {.tp = {{1, 2}, {1}}, .ranks = {{{3}, {0, 2}}, {{1}}}})};
  History resumed;
  for (int64_t step = 1; auto& options : jobs) {
    options.optimizer = OptimizerKind::AdamW;
    manual_seed(step == 1 ? 3 : 99);
    detail::Learner learner(world, options);
    Checkpointer checkpointer(world, configs.folder / "run");
    CHECK(checkpointer.load(learner.state()).has_value() == (step > 1));
    std::ranges::copy(run_steps(learner, step, step), std::back_inserter(resumed));
    checkpointer.save(learner.state(), {step++});
    models::export_model(learner.pipelined, configs.folder / "export");
  }
  manual_seed(3);
  detail::Learner straight(world, jobs[2]);
  assert_close(at::tensor(resumed), at::tensor(run_steps(straight, 1, 4)), {1e-4, 0});

  jobs[0].model = configs.folder / "export";
  detail::Learner exported(world, jobs[0]);
  CHECK(exported.total_loss(batch_of_step(5)) ==
        doctest::Approx(straight.total_loss(batch_of_step(5))).epsilon(1e-4));
}

TEST_SUITE_END();

TEST_CASE_RANKS("micro-batches in bf16 differ from one process only by their rounding", 2) {
  const SmallModels configs(world);
  auto options = job(configs.llama, {.pp = 2});
  options.dtype = at::kBFloat16;
  assert_equals_one_process(world, options, 0x1p-7);
  const auto largest_send = [&](at::ScalarType dtype) {
    options.dtype = dtype;
    detail::Learner learner(world, options);
    const CollectiveRecorder recorder;
    learner.total_loss(batch_of_step(1));
    int64_t bytes = 0;
    for (const auto& record : recorder.collectives()) {
      bytes = std::max(bytes, record.kind == Collective::Send ? record.bytes : 0);
    }
    return bytes;
  };
  if (const int64_t narrow = largest_send(at::kBFloat16), wide = largest_send(at::kFloat);
      world.rank() == 0) {
    CHECK(narrow > 0);
    CHECK(2 * narrow == wide);
  }
}

TEST_CASE_RANKS("a rank builds only its stage, and gets only its shard of an activation", 4) {
  const detail::MemoryMeter meter;
  TrainOptions options = job("small", {.pp = 2}, {.tp = 2});
  options.micro_batches = 1;
  detail::Learner learner(world, options);
  auto& stage = learner.pipelined.pipeline.stage();
  CHECK(stage.named_parameters().contains("model.layers.2.mlp.up_proj.weight") ==
        (world.rank() >= 2));
  const CollectiveRecorder recorder;
  const auto tokens = torch::zeros({kRows, 2}, at::kLong);
  learner.total_loss({tokens, tokens});
  int64_t whole = 0;
  for (const auto& parameter : learner.pipelined.model->parameters()) {
    whole += 4 * parameter.numel();
  }
  CHECK(meter.peak() > whole * 0.24);
  CHECK(meter.peak() < whole * 0.27);
  CHECK(recorder.count(Collective::Send) == (world.rank() < 2 ? 1 : 0));
  for (const auto& record : recorder.collectives()) {
    CHECK((record.kind != Collective::Send || record.bytes == kRows * 256 * 4));
  }
}

TEST_CASE("flags that cannot work are refused with the fix, before any weight is made") {
  const auto refuses = [](const StageOptions& stages, const std::vector<std::string>& parts) {
    assert_throws([&] { detail::count_ranks(job("llama3-405b", stages)); }, parts);
  };
  refuses({.pp = 2, .blocks = {{60, 60}}}, {"126 blocks", "[63, 63]"});
  refuses({.pp = 127}, {"127 stages", "126"});
  refuses({.tp = {{1}, {1}}, .batches = {6, 0}}, {"pipeline 1 has an empty batch"});
  refuses({.tp = {{1}, {1}}, .batches = {6}}, {"--pipeline-batches", "2 pipelines"});
  refuses({.tp = {{2, 1}}, .ranks = {{{0, 1}, {1}}}}, {"rank 1 is used twice", "0 to 2"});
  refuses({.pp = 2, .tp = {{1, 1}}}, {"leave out --pp"});
}

}  // namespace
}  // namespace tessera::testing
