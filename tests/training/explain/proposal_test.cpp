#include <tessera/training/explain/proposal.h>
#include <tessera/training/run/stages.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

TEST_CASE("a device of half the speed is proposed half the work") {
  const auto [best, even] =
      detail::propose(models::read_config("small"), {{{100, 8}, {50, 8}}}, 96, 256);
  CHECK(best.stages.batches == std::vector<int64_t>{64, 32});
  CHECK(even.seconds / best.seconds == doctest::Approx(1.5).epsilon(0.02));
  CHECK(detail::count_ranks({.model = "small", .batch = 96, .stages = best.stages}) == 2);
}

TEST_CASE("blocks go where the memory is, and a model that fits nowhere is refused") {
  const auto config = models::read_config("llama3-8b");
  const auto [best, even] = detail::propose(config, {{{2e5, 120}, {1e5, 37}}}, 16, 512);
  REQUIRE(best.stages.blocks.size() == 1);
  CHECK(best.stages.ranks[0][0] == std::vector<int64_t>{1});
  // The table's state takes 8.4 GB. A block's takes 3.5 GB, and its activations 0.4.
  CHECK(best.stages.blocks[0][0] == 7);
  CHECK(std::isinf(even.seconds));
  assert_throws([&] { detail::propose(config, {{{1e5, 24}, {1e5, 24}}}, 16, 512); },
                {"Add memory"});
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
