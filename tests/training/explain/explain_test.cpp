#include <c10/core/CPUAllocator.h>
#include <nlohmann/json.hpp>

#include "support/common.h"

namespace tessera::testing {
namespace {

TEST_CASE_RANKS("a dry run has the collectives and the peak memory of the real step", 4) {
  const TrainOptions base{.model = "small", .batch = 4, .sequence_length = 32};
  std::vector jobs(4, base);
  jobs[0].dims = {.dp_shard = 2, .tp = 2};
  jobs[1].dims = {.dp_replicate = 2, .dp_shard = 2};
  jobs[1].plan.recompute = models::RecomputeMode::Block;
  jobs[2].dims = {.tp = 2};
  jobs[2].stages.pp = 2;
  jobs[2].micro_batches = 2;
  jobs[3].dims = {.tp = 4};
  jobs[3].dtype = at::kBFloat16;
  jobs[3].batch = 1;
  for (const auto& options : jobs) {
    CAPTURE(&options - jobs.data());
    const auto dry = nlohmann::json::parse(explain(options, world.rank()).json());
    const auto real =
        nlohmann::json::parse(detail::observe(world, detail::step_of(options)).json());
    CHECK(real["collectives"].size() > 10);
    CHECK(nlohmann::json::diff(dry["collectives"], real["collectives"]).dump() == "[]");
    CHECK(dry["parameters"] == real["parameters"]);
    CHECK(dry["unplanned"].dump() == "[]");
    for (const auto& [name, bytes] : real["memory"].items()) {
      CAPTURE(name);
      CHECK(dry["memory"][name].get<double>() / bytes.get<double>() ==
            doctest::Approx(1).epsilon(0.1).scale(0));
    }
  }
}

TEST_CASE("a later stage is explained under Muon, which clips only that stage's attention") {
  const TrainOptions job{.stages = {.pp = 2}, .optimizer = OptimizerKind::Muon};
  CHECK(explain(job, /*rank=*/1).memory.optimizer > 0);
}

TEST_CASE("a user's own model is explained on a thousand ranks, with what no plan asked for") {
  constexpr int64_t kWidth = 1 << 16;
  const auto build = [](const World& world) -> TrainingStep {
    const DeviceMesh mesh(world, {{"tp", world.size()}});
    const auto layer = [&] {
      const DeferredInit deferred(mesh);
      return nn::Linear(torch::nn::LinearOptions(kWidth, kWidth).bias(false));
    }();
    parallelize_module(*layer.ptr(), mesh, {{"", ColwiseParallel()}});
    return {layer.ptr(), [layer] { layer(torch::ones({8, kWidth})).cumsum(1).sum().backward(); }};
  };
  const auto explanation = explain(1024, build);
  CHECK(explanation.memory.parameters == 4 * kWidth * kWidth / 1024);
  REQUIRE(!explanation.unplanned.empty());
  CHECK(explanation.unplanned[0].starts_with("cumsum needs to move [8, 65536] on tp: Shard(1)"));
  CHECK(explanation.table().find("Float [65536, 65536] on tp: Shard(0)") != std::string::npos);
}

TEST_CASE("one process explains each rank in turn, with that rank's own shards") {
  const auto build = [](const World& world) -> TrainingStep {
    const nn::Linear layer(torch::nn::LinearOptions(64, 7).bias(false));
    parallelize_module(*layer.ptr(), DeviceMesh(world, {{"tp", 3}}), {{"", ColwiseParallel()}});
    return {layer.ptr(), [layer] { layer(torch::ones({8, 64})).sum().backward(); }};
  };
  for (const auto& [rank, rows] : {std::pair(0, 3), {2, 1}, {1, 3}}) {
    CHECK(explain(3, build, rank).memory.parameters == rows * 64 * 4);
  }
}

TEST_CASE("a step that declares parts, or picks rows by a mask, is explained") {
  const auto build = [](const World& world) -> TrainingStep {
    return {std::make_shared<torch::nn::Module>(), [mesh = line_mesh(world)] {
              const auto rows =
                  DistributedTensor::from_local(torch::ones({2, 8}), mesh, {Shard(0)});
              CHECK(rows.sizes() == at::IntArrayRef({8, 8}));
              CHECK(local_part(rows.index({torch::arange(8) != 3})).size(0) == 1);
            }};
  };
  explain(4, build, /*rank=*/1);
}

TEST_CASE_RANKS("a dry run on one rank leaves the real job as it was", 2) {
  const auto mesh = line_mesh(world);
  auto [model, reference] = twins([] { return torch::nn::Linear(4, 3); });
  fully_shard(*model, mesh);
  const auto batch = counting({2, 4});
  const auto deleter = [] { return c10::GetCPUAllocator()->allocate(1 << 20).get_deleter(); };
  const auto before = deleter();
  {
    const NoGradientSync no_sync;
    backward_from(model(shard_batch(batch, mesh)));
  }
  model(shard_batch(batch, mesh));
  manual_seed(5);
  if (world.rank() == 0) {
    explain(2, [](const World& dry) -> TrainingStep {
      torch::nn::Linear layer(4, 3);
      fully_shard(*layer, line_mesh(dry));
      return {layer.ptr(), [layer]() mutable { layer(torch::ones({2, 4})).sum().backward(); }};
    });
  }
  const auto drawn = torch::randn({3});
  manual_seed(5);
  CHECK(drawn.equal(torch::randn({3})));
  CHECK((deleter() == before));
  backward_from(model(shard_batch(batch, mesh)));
  backward_from(reference(batch) * 2);
  assert_grads_close(*model, *reference);
}

}  // namespace
}  // namespace tessera::testing
