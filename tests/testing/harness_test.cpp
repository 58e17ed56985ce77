#include "support/common.h"
#include "support/processes.h"

namespace tessera::testing {

// Cases that must fail. Only the test below runs them.
TEST_SUITE("specimens" * doctest::skip()) {
  TEST_CASE_RANKS("specimen: a check", 3) {
    INFO("some context");
    CHECK(world.rank() != 2);
  }

  TEST_CASE_RANKS("specimen: an exception", 2) {
    CHECK(world.size() == 2);
    TORCH_CHECK(world.rank() == 0, "thrown by the specimen");
  }

  TEST_CASE_RANKS("specimen: a kill", 2) {
    CHECK(world.size() == 2);
    if (world.rank() == 1) {
      raise(SIGKILL);
    }
  }

  TEST_CASE_RANKS("specimen: no assertion", 2) {
    if (world.rank() == 0) {
      CHECK(world.size() == 2);
    }
  }
}

TEST_CASE("the harness reports a failure on any rank once, with the rank") {
  const std::vector<std::tuple<std::string, int, Words>> specimens{
      {"a check", 2, {"world.rank() != 2", "harness_test.cpp", "some context"}},
      {"an exception", 1, {"thrown by the specimen"}},
      {"a kill", 1, {"killed by signal 9"}},
      {"no assertion", 1, {"asserted nothing"}}};
  for (const auto& [name, rank, parts] : specimens) {
    Processes job;
    const int status =
        job.wait(job.start(fmt::format("'{}' --no-skip '--test-case=specimen: {}'",
                                       fs::read_symlink("/proc/self/exe").string(), name)));
    const auto log = job.log();
    INFO(log);
    CHECK(status != 0);
    CHECK(count_in(log, rank_here(rank)) == 1);
    CHECK(count_in(log, "rank 0") == 0);
    CHECK(count_in(log, parts[0]) == 1);
    for (const auto& part : parts) {
      CHECK(count_in(log, part) > 0);
    }
  }
}

}  // namespace tessera::testing
