#include "support/common.h"
#include "support/processes.h"

// A job that must end without its timeout is given one that outlasts the test.
namespace tessera::testing {
namespace {

std::string faulty(std::string_view fault, int victim, std::string_view backend,
                   int timeout = 900) {
  return fmt::format("'{}' {} {} {} {}", kFaultyRank, fault, victim, backend, timeout);
}

std::string launched(int ranks, const std::string& command) {
  return fmt::format("'{}' run -n {} {}", kTessera, ranks, command);
}

Words other_ranks(int size, int victim) {
  Words names;
  for (int rank = 0; rank < size; ++rank) {
    if (rank != victim) {
      names.push_back(fmt::format("rank {}", rank));
    }
  }
  return names;
}

void assert_all_fail(Processes& job, const std::vector<pid_t>& ranks, int except = -1) {
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (rank != except) {
      CHECK(job.wait(ranks[rank]) != 0);
    }
  }
}

}  // namespace

TEST_CASE("a killed rank is named once, with host and operation, though no launcher saw it") {
  for (const auto& [backend, victim] : {std::pair("shm", 2), {"gloo", 1}, {"gloo", 0}}) {
    CAPTURE(backend);
    Processes job;
    const auto ranks =
        job.start_by_hand(3, "TESSERA_HISTORY_DIR=history " + faulty("loop", -1, backend));
    job.ready_ranks(3);
    kill(ranks[victim], SIGKILL);
    assert_all_fail(job, ranks);
    job.assert_error({rank_here(victim) + ": was killed or crashed", "along tp"},
                     other_ranks(3, victim));
    const auto history =
        read_file(job.folder / fmt::format("history/rank-{}.txt", (victim + 1) % 3));
    CHECK(count_in(history, "all_reduce(sum) of 12 bytes of Float [3] along tp") >= 10);
  }
}

TEST_CASE("the launcher names the signal of a rank that crashes, and returns it") {
  Processes job;
  const pid_t launcher = job.start(launched(2, faulty("loop", -1, "gloo")));
  const auto ranks = job.ready_ranks(2);
  kill(ranks[1], SIGABRT);
  CHECK(job.wait(launcher) == 128 + SIGABRT);
  job.assert_error({rank_here(1) + ": killed by signal 6", "along tp"}, {"rank 0"});
  CHECK(!is_running(ranks[0]));
}

TEST_CASE("a frozen rank is named, and not those who wait for it or for each other") {
  // On the 2 x 2 mesh, rank 0 shares no group with rank 3.
  for (const auto& [backend, victim] : {std::pair("shm", 3), {"gloo", 3}, {"shm", 0}}) {
    CAPTURE(backend);
    Processes job;
    const auto ranks = job.start_by_hand(4, faulty("loop", -1, backend, 3));
    job.ready_ranks(4);
    kill(ranks[victim], SIGSTOP);
    assert_all_fail(job, ranks, victim);
    job.assert_error({rank_here(victim) + ": frozen", "timed out after 3 s", "along"},
                     other_ranks(4, victim));
  }
}

TEST_CASE("a rank that is stuck in its own code is traced through the ranks that wait for it") {
  Processes job;
  CHECK(job.wait(job.start(launched(4, faulty("hang", 3, "auto", 3)))) == 1);
  job.assert_error({rank_here(3) + ": alive, but did not come", "3 s"}, other_ranks(4, 3));
}

TEST_CASE("a job that is suspended as a whole for longer than its timeout goes on") {
  Processes job;
  const auto ranks = job.start_by_hand(2, faulty("loop", -1, "shm", 3));
  job.ready_ranks(2);
  for (const auto& [number, pause] : {std::pair(SIGSTOP, 4), {SIGCONT, 1}}) {
    kill(ranks[0], number);
    kill(ranks[1], number);
    sleep(pause);
  }
  CHECK(job.log() == "");
  CHECK(is_running(ranks[0]));
  CHECK(is_running(ranks[1]));
}

TEST_CASE("an error ends ranks that are in a collective or busy, and is printed once") {
  for (const auto& [fault, backend] :
       {std::pair("throw", "gloo"), {"throw-while-busy", "shm"}, {"uncaught", "shm"}}) {
    CAPTURE(fault);
    Processes job;
    assert_all_fail(job, job.start_by_hand(2, faulty(fault, 1, backend)));
    job.assert_error({rank_here(1) + ": the disk is on fire", "along tp"}, {"rank 0"});
  }
}

TEST_CASE("a stage that tries a failed step again ends the job with the first cause") {
  Processes job;
  assert_all_fail(job, job.start_by_hand(2, faulty("retry", -1, "shm")));
  job.assert_error({rank_here(1) + ": Pipeline: no step can follow", "the disk is on fire"},
                   {"rank 0"});
}

TEST_CASE("a mistake that every rank makes before it joins is printed once") {
  Processes by_hand;
  assert_all_fail(by_hand, by_hand.start_by_hand(2, faulty("mistake", -1, "auto")));
  by_hand.assert_error({"a mistake that every rank makes"});
  Processes job;
  CHECK(job.wait(job.start(launched(2, faulty("mistake", -1, "auto")))) == 1);
  job.assert_error({"a mistake that every rank makes"});
}

TEST_CASE("a rank that exits early is named at once, whatever its status") {
  for (const auto& [backend, victim] : {std::pair("shm", 1), {"gloo", 0}}) {
    CAPTURE(backend);
    Processes job;
    assert_all_fail(job, job.start_by_hand(2, faulty("return", victim, backend)), victim);
    job.assert_error({rank_here(victim) + ": exited while others waited for it"},
                     other_ranks(2, victim));
  }
  for (const char* fault : {"exit", "slow-exit"}) {
    Processes job;
    CHECK(job.wait(job.start(launched(2, faulty(fault, 1, "auto")))) == 3);
    job.assert_error({rank_here(1) + ": exited with status 3"}, {"rank 0"});
  }
}

TEST_CASE("a rank that never starts is named") {
  for (const int absent : {0, 1}) {
    Processes job;
    assert_all_fail(job, job.start_by_hand(2, faulty("absent", absent, "auto", 2), absent));
    job.assert_error({fmt::format("rank {}: late or missing", absent)}, other_ranks(2, absent));
  }
}

TEST_CASE("ranks with different meshes or backends stop without waiting for the timeout") {
  Processes meshes;
  CHECK(meshes.wait(meshes.start(launched(4, faulty("mesh", 3, "gloo")))) == 1);
  meshes.assert_error({"wait for each other", "same mesh", "connect ranks 0, 1, 2, 3",
                       "waits for rank 3 to connect"});
  Processes backends;
  CHECK(backends.wait(backends.start(launched(2, faulty("backend", 1, "auto")))) == 1);
  backends.assert_error({rank_here(1), "backend gloo", "backend auto"});
}

TEST_CASE("ranks that call collectives along different axes are shown with both calls") {
  for (const auto& [backend, timeout] : {std::pair("shm", 900), {"gloo", 3}}) {
    CAPTURE(backend);
    Processes job;
    CHECK(job.wait(job.start(launched(4, faulty("other-axis", 3, backend, timeout)))) == 1);
    job.assert_error({"for each other", rank_here(3) + " waits for rank 1", "along dp",
                      rank_here(2) + " waits for rank 3", "along tp"});
  }
}

TEST_CASE("ranks that cannot have shared memory use Gloo and say so, unless it was asked for") {
  Processes job;
  job.run(launched(2, faulty("small-files", 0, "auto")));
  job.assert_error({"use Gloo", "rank 0 may not make a file", "local rank 1, over gloo"}, {}, 0);
  CHECK(count_in(job.log(), "Note: ") == 1);
  Processes strict;
  CHECK(strict.wait(strict.start(launched(2, faulty("small-files", 0, "shm")))) == 1);
  strict.assert_error({"the shm backend was asked for", "may not make a file"});
}

}  // namespace tessera::testing
