#include <tessera/training/explain/proposal.h>
#include <tessera/training/run/stages.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

TEST_CASE("a device of half the speed is proposed half the work") {
  const TrainOptions job{.model = "small", .batch = 96, .sequence_length = 256};
  const auto [best, even] = detail::propose(job, {{{100, 8}, {50, 8}}});
  CHECK(best.at(0).stages.batches == std::vector<int64_t>{64, 32});
  CHECK(even.value().seconds / best[0].seconds == doctest::Approx(1.5).epsilon(0.02));
  CHECK(detail::count_ranks(best[0].applied_to(job)) == 2);
}

TEST_CASE("blocks go where the memory is, and a model that fits nowhere is refused") {
  const TrainOptions job{.model = "llama3-1b", .batch = 4, .sequence_length = 512};
  const auto [best, even] = detail::propose(job, {{{2e5, 23}, {1e5, 9}}});
  const auto& stages = best.at(0).stages;
  REQUIRE(stages.blocks.size() == 1);
  CHECK(stages.ranks[0][0] == std::vector<int64_t>{1});
  // The table's state takes 4.2 GB. A block's takes 0.97 GB, and its activations 0.2.
  CHECK(stages.blocks[0][0] <= 4);
  CHECK(explain(best[0].applied_to(job), 1).memory.peak <= 9e9);
  CHECK(std::isinf(even.value().seconds));
  assert_throws([&] { detail::propose(job, {{{1e5, 4}, {1e5, 4}}}); }, {"Add memory"});
}

TEST_CASE("like devices get meshes that fit by explain, for the job's optimizer") {
  TrainOptions job{.model = "medium", .batch = 8, .sequence_length = 1024};
  const detail::Cluster cluster{std::vector<detail::Cluster::Device>(4, {100, 0.8})};
  const auto proposals = detail::propose(job, cluster).best;
  CHECK(proposals.size() == 3);
  CHECK(std::ranges::is_sorted(proposals, {}, &detail::Proposal::seconds));
  CHECK(detail::count_ranks(proposals[0].applied_to(job)) == 4);
  CHECK(explain(proposals[0].applied_to(job)).memory.peak <= proposals[0].peak_bytes * 1.01);
  CHECK(proposals[0].peak_bytes <= 0.8e9);
  // Adam's state alone takes 0.5 GB of each device.
  const detail::Cluster smaller{std::vector<detail::Cluster::Device>(4, {100, 0.48})};
  assert_throws([&] { detail::propose(job, smaller); }, {"Add memory"});
  job.optimizer = OptimizerKind::Sgd;
  CHECK(detail::propose(job, smaller).best.at(0).peak_bytes <= 0.48e9);
}

TEST_CASE("a faulty device file is named with its fault") {
  const TemporaryFolder folder;
  const auto read = [&](const char* text) {
    write_file(folder / "devices.json", text);
    return detail::read_cluster(folder / "devices.json");
  };
  CHECK(read("\xEF\xBB\xBF{\"devices\": [{\"speed\": 2.5, \"memory_gb\": 8}]}\r\n")
            .devices[0]
            .speed == 2.5);
  assert_throws([&] { read(R"({"devices": [{"speed": 0, "memory_gb": 8}]})"); },
                {"devices.json", "speed"});
  assert_throws([&] { read(R"({"devices": [3]})"); }, {"speed"});
  assert_throws([&] { read(R"({"devices": []})"); }, {"1 to 256"});
  assert_throws([&] { read(R"({"gpus": []})"); }, {"unknown key \"gpus\""});
}

}  // namespace
}  // namespace tessera::testing
