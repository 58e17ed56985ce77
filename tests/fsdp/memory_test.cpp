#include <tessera/runtime/support/memory_meter.h>

#include "fsdp/network.h"
#include "support/common.h"

namespace tessera::testing {
namespace {

constexpr int kUnits = 12;
constexpr int64_t kWidth = 128;
constexpr double kUnitBytes = 2 * kWidth * (kWidth + 1) * 4;
/// Activations, in units.
constexpr double kSlack = 0.15;

double in_units(int64_t bytes) {
  return static_cast<double>(bytes) / kUnitBytes;
}

}  // namespace

TEST_SUITE("memory") {
  TEST_CASE_RANKS("a rank holds its share of the state and two gathered units at most", 4) {
    const auto mesh = line_mesh(world);
    detail::MemoryMeter all;
    Network network(kUnits, kWidth, kWidth);
    shard_blocks(network, mesh);
    const double share = kUnits / 4.0;
    CHECK(in_units(all.now()) == share);
    optim::AdamW optimizer(network);
    const auto batch = shard_batch(torch::randn({4, kWidth}), mesh);
    for (int step = 0; step < 3; ++step) {
      INFO("step ", step);
      detail::MemoryMeter bytes;
      {
        const auto loss = network.forward(batch).square().mean();
        CHECK(in_units(bytes.peak()) >= 2);
        CHECK(in_units(bytes.peak()) < 2 + kSlack);
        loss.backward();
      }
      // Backward adds the whole gradients of the unit that it computes and the one being reduced.
      CHECK(in_units(bytes.peak()) < share + 2 + 2 + kSlack);
      CHECK(in_units(bytes.now()) == share);
      optimizer.step();
      CHECK(in_units(all.now()) < 4 * share + kSlack);
      optimizer.zero_grad();
    }
  }

  TEST_CASE_RANKS("a model that is cast and then trained lets go of its earlier shards", 2) {
    const auto mesh = line_mesh(world);
    const detail::MemoryMeter all;
    Network network(2, kWidth, kWidth);
    shard_blocks(network, mesh);
    const auto batch = shard_batch(torch::randn({4, kWidth}), mesh);
    for (int round = 0; round < 2; ++round) {
      network.to(at::kDouble);
      network.to(at::kFloat);
      for (int step = 0; step < 2; ++step) {
        network.forward(batch).square().mean().backward();
        optim::SGD(network).step();
        network.zero_grad();
      }
      CHECK(in_units(all.now()) < 1 + kSlack);
    }
  }

  TEST_CASE_RANKS("each ZeRO stage shards one more kind of state", 4) {
    const auto mesh = line_mesh(world);
    const double share = kUnits / 4.0;
    for (const int stage : {1, 2, 3}) {
      INFO("stage ", stage);
      manual_seed(1);
      Network reference(kUnits, kWidth, kWidth);
      const auto batches = torch::randn({3, 4, kWidth});
      for (const auto& batch : batches.unbind()) {
        reference.forward(batch).square().mean().backward();
      }
      manual_seed(1);
      detail::MemoryMeter bytes;
      Network network(kUnits, kWidth, kWidth);
      const auto units = shard_blocks(network, mesh);
      optim::AdamW optimizer(network);
      const auto state = optimizer.state_dict();
      const CollectiveRecorder recorder;
      double held = 0;
      if (stage < 3) {
        std::ranges::for_each(units, &ShardedUnit::unshard);
      }
      for (int64_t part = 0; part < 3; ++part) {
        held = in_units(bytes.now());
        std::optional<NoGradientSync> no_sync;
        if (stage == 1 && part < 2) {
          no_sync.emplace();
        }
        network.forward(shard_batch(batches[part], mesh)).square().mean().backward();
      }
      // The master weights and Adam's two moments are always sharded.
      const double expected = 3 * share + (stage < 3 ? kUnits : 0) + (stage < 2 ? kUnits : share);
      CHECK(std::abs(held - expected) < kSlack);
      CHECK(recorder.count(Collective::AllGather) == (stage < 3 ? kUnits : 3 * (2 * kUnits - 2)));
      CHECK(recorder.count(Collective::ReduceScatter) == (stage < 2 ? kUnits : 3 * kUnits));
      assert_grads_close(network, reference, kReordered);
    }
  }
}

}  // namespace tessera::testing
