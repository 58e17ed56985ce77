#include <tessera/runtime/job/host_share.h>
#include <tessera/runtime/job/sockets.h>

#include "support/common.h"
#include "support/processes.h"

namespace tessera::testing {
namespace {

std::string node_command(int node, int port, const std::string& rest) {
  return fmt::format("'{}' run --nnodes 2 --node-rank {} --master-port {} {}", kTessera, node, port,
                     rest);
}

/// The descriptors of a process, as /proc shows them.
std::string open_files(pid_t process) {
  std::string names;
  for (const auto& entry : fs::directory_iterator(fmt::format("/proc/{}/fd", process))) {
    std::error_code closed;
    names += fs::read_symlink(entry, closed).string() + "\n";
  }
  return names;
}

/// The addresses, in /proc's hexadecimal, on which a process listens.
std::set<std::string> listening_addresses(pid_t process) {
  const auto files = open_files(process);
  std::set<std::string> addresses;
  for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    std::ifstream lines(table);
    for (std::string line; std::getline(lines, line);) {
      std::istringstream stream(line);
      const Words fields{std::istream_iterator<std::string>(stream), {}};
      if (fields[3] == "0A" && count_in(files, "socket:[" + fields[9] + "]") > 0) {
        addresses.insert(fields[1].substr(0, fields[1].find(':')));
      }
    }
  }
  return addresses;
}

}  // namespace

TEST_CASE("any program gets torchrun's variables, and its first bad status ends the others") {
  Processes job;
  job.run(
      fmt::format("'{}' run -n 2 sh -c 'echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE "
                  "$MASTER_ADDR'",
                  kTessera));
  CHECK(job.wait(job.start(fmt::format(
            "'{}' run -n 3 sh -c '[ $RANK = 2 ] && exit 7; exec sleep 900'", kTessera))) == 7);
  job.assert_error(
      {"0/2 0/2 127.0.0.1\n", "1/2 1/2 127.0.0.1\n", rank_here(2) + ": exited with status 7"});
  Processes missing;
  CHECK(missing.wait(missing.start(fmt::format("'{}' run -n 2 ./absent", kTessera))) == 1);
  missing.assert_error({"cannot run \"./absent\""});
}

TEST_CASE("a killed launcher leaves no rank, even inside a script, no port and no file") {
  Processes job;
  const int port = free_port();
  const pid_t launcher = job.start(
      fmt::format("'{}' run -n 2 --master-port {} sh -c '\"$0\" loop -1 gloo 900; true' '{}'",
                  kTessera, port, kFaultyRank));
  const auto ranks = job.ready_ranks(2);
  for (const pid_t process : {launcher, ranks[0], ranks[1]}) {
    CHECK(listening_addresses(process) == std::set<std::string>{"0100007F"});
  }
  kill(launcher, SIGKILL);
  job.wait(launcher);
  job.wait_until([&] { return std::ranges::none_of(ranks, is_running); });
  CHECK_NOTHROW(detail::listen_on({"127.0.0.1", port}));
  for (const pid_t process : {launcher, ranks[0], ranks[1]}) {
    CHECK_FALSE(fs::exists(fmt::format("/dev/shm/__KMP_REGISTERED_LIB_{}_{}", process, getuid())));
  }
}

TEST_CASE("two jobs on one host do not meet, and their shared memory has no name to open") {
  Processes first;
  Processes second;
  const auto command = fmt::format("'{}' run -n 2 '{}' loop -1 shm 900", kTessera, kFaultyRank);
  const pid_t launcher = first.start(command);
  const pid_t other_launcher = second.start(command);
  const auto ranks = first.ready_ranks(2);
  const auto others = second.ready_ranks(2);
  const auto segments = [](pid_t process) {
    std::set<std::string> names;
    std::ifstream maps(fmt::format("/proc/{}/maps", process));
    for (std::string line; std::getline(maps, line);) {
      if (count_in(line, "rw-s") > 0 && count_in(line, "tessera-") > 0) {
        names.insert(line.substr(line.find('/')));
        CHECK(count_in(line, "/memfd:") == 1);
      }
    }
    return names;
  };
  CHECK(segments(ranks[0]).size() == 1);
  CHECK(segments(ranks[0]) == segments(ranks[1]));
  CHECK(segments(ranks[0]) != segments(others[0]));
  CHECK(count_in(open_files(ranks[0]), "memfd") == 0);
  kill(launcher, SIGTERM);
  CHECK(first.wait(launcher) == 128 + SIGTERM);
  CHECK(is_running(other_launcher));
  CHECK(second.log() == "");
}

TEST_CASE("two nodes use Gloo between them, and restart together until the job succeeds") {
  Processes job;
  const int port = free_port();
  const auto rest = fmt::format("-n 1 --max-restarts 2 '{}' twice 1 auto 900", kFaultyRank);
  const pid_t second = job.start(node_command(1, port, rest));
  job.run(node_command(0, port, rest));
  CHECK(job.wait(second) == 0);
  job.assert_error({"Restart 1 of 2, after " + rank_here(1) + ": attempt 0 fails", "Restart 2 of 2",
                    "rank 1 of 2 is local rank 0, over gloo"},
                   {"Note"}, 0);
}

TEST_CASE("a signal to one node ends the job for good on the other") {
  Processes job;
  const int port = free_port();
  const auto* rest = "-n 1 --max-restarts 3 sh -c 'touch up$RANK; exec sleep 900'";
  const pid_t first = job.start(node_command(0, port, rest));
  const pid_t second = job.start(node_command(1, port, rest));
  job.wait_until([&] { return exists(job.folder / "up0") && exists(job.folder / "up1"); });
  kill(second, SIGTERM);
  CHECK(job.wait(second) == 128 + SIGTERM);
  CHECK(job.wait(first) != 0);
  job.assert_error({rank_here(1) + ": killed by signal 15"}, {"Restart"}, /*times=*/2);
}

TEST_CASE("a script may run one program after another, though rank 0 is slow to end the first") {
  const auto script =
      fmt::format("sh -c '\"$0\" linger 0 gloo 20 && \"$0\" none 0 gloo 20' '{}'", kFaultyRank);
  Processes launched;
  launched.run(fmt::format("'{}' run -n 2 {}", kTessera, script));
  Processes by_hand;
  for (const pid_t rank : by_hand.start_by_hand(2, script)) {
    CHECK_MESSAGE(by_hand.wait(rank) == 0, by_hand.log());
  }
  CHECK(count_in(launched.log(), "over gloo") == 4);
  CHECK(count_in(by_hand.log(), "over gloo") == 4);
}

TEST_CASE("a restart is not held up by the frozen hub of the attempt before") {
  Processes job;
  // The launcher kills only the shell. In the restart, rank 1 looks for the hub first.
  write_file(job.folder / "rank",
             R"([ $TORCHELASTIC_RESTART_COUNT = 0 ] && { "$1" loop -1 auto 2; exit 1; }
[ $RANK = 0 ] && sleep 3
exec "$1" none -1 auto 20)");
  const pid_t launcher =
      job.start(fmt::format("'{}' run -n 2 --max-restarts 1 sh rank '{}'", kTessera, kFaultyRank));
  const pid_t frozen = job.ready_ranks(2)[0];
  kill(frozen, SIGSTOP);
  CHECK(job.wait(launcher) == 0);
  kill(frozen, SIGKILL);
  CHECK(count_in(job.log(), "over shm") == 2);
}

TEST_CASE("ranks meet though their launchers have counted different numbers of restarts") {
  Processes job;
  job.run(fmt::format(
      "'{}' run -n 2 sh -c 'TORCHELASTIC_RESTART_COUNT=$RANK exec \"$0\" none 0 auto 20' '{}'",
      kTessera, kFaultyRank));
  CHECK(count_in(job.log(), "over shm") == 2);
}

TEST_CASE("ranks share only the cores and the GPUs that they have in common") {
  const auto share = [](const Words& views, size_t own) {
    const auto found = detail::share_of_host(views, own);
    return fmt::format("{:.2f} cores, user {} of {}", found.cores, found.gpu_user, found.gpu_users);
  };
  CHECK(share({"1111 ", "1111 "}, 1) == "2.00 cores, user 1 of 2");
  CHECK(share({"11 0", "0011 1"}, 1) == "2.00 cores, user 0 of 1");
  CHECK(share({"11 0 3", "011 0 4", "001 0 3"}, 2) == "0.50 cores, user 1 of 2");
  CHECK(share({"11 ", "0011 ", "11 "}, 1) == "1.00 cores, user 1 of 3");
  CHECK(detail::share_of_host(Words(6, "111111 "), 0).cores >= 1);
  cpu_set_t cores{};
  REQUIRE(sched_getaffinity(0, sizeof(cores), &cores) == 0);
  CHECK(static_cast<int>(detail::share_of_host({detail::view_of_host()}, 0).cores) ==
        CPU_COUNT(&cores));
}

TEST_CASE("too few file descriptors are refused at once, and a low soft limit is raised") {
  const auto limited = [](const char* limit) {
    return fmt::format(
        "sh -c 'ulimit {} 16 && exec \"$0\" run -n 4 \"$1\" none 0 gloo 900' '{}' '{}'", limit,
        kTessera, kFaultyRank);
  };
  Processes job;
  CHECK(job.wait(job.start(limited("-n"))) == 1);
  job.assert_error({"4 ranks", "open files", "the limit is 16", "ulimit -n"});
  job.run(limited("-Sn"));
}

TEST_CASE("restarts run out") {
  Processes job;
  CHECK(job.wait(job.start(fmt::format("'{}' run -n 1 --max-restarts 1 sh -c 'echo tried; exit 4'",
                                       kTessera))) == 4);
  job.assert_error({"Restart 1 of 1", "exited with status 4"});
  CHECK(count_in(job.log(), "tried") == 2);
}

TEST_CASE("a failure on one node ends the other, though the program never joined a World") {
  Processes job;
  const int port = free_port();
  const pid_t first = job.start(node_command(0, port, "-n 1 sh -c 'touch up; exec sleep 900'"));
  job.wait_until([&] { return exists(job.folder / "up"); });
  const pid_t second = job.start(node_command(1, port, "-n 1 false"));
  CHECK(job.wait(second) != 0);
  CHECK(job.wait(first) != 0);
  job.assert_error({rank_here(1) + ": exited with status"}, {"rank 0"}, /*times=*/2);
}

TEST_CASE("a missing node is named, by the ranks or by the launcher") {
  const auto program = fmt::format("-n 1 '{}' absent 1 auto 2", kFaultyRank);
  for (const auto& [node, rest, cause] :
       {std::tuple(0, program, "rank 1 on node 1: late or missing"),
        {0, "-n 1 --timeout 2 true", "node 1: late or missing"},
        {1, "-n 1 --timeout 2 sleep 900", "node 0: late or missing"}}) {
    Processes job;
    CHECK(job.wait(job.start(node_command(node, free_port(), rest))) == 1);
    job.assert_error({cause});
  }
}

TEST_CASE("nodes that were given different numbers of ranks say so") {
  Processes job;
  const int port = free_port();
  const pid_t first = job.start(node_command(0, port, "-n 1 sleep 900"));
  CHECK(job.wait(job.start(node_command(1, port, "-n 2 sleep 900"))) == 1);
  CHECK(job.wait(first) == 1);
  job.assert_error({"node 1 on", "-n 2", "-n 1"}, {}, /*times=*/2);
}

TEST_CASE("ranks that have only Slurm's variables form a world") {
  Processes job;
  const int port = free_port();
  std::vector<pid_t> ranks;
  for (const int rank : {0, 1}) {
    ranks.push_back(job.start(fmt::format(
        "SLURM_PROCID={} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=127.0.0.[1-2] MASTER_PORT={} "
        "'{}' none -1 auto 900",
        rank, port, kFaultyRank)));
  }
  CHECK(job.wait(ranks[0]) == 0);
  CHECK(job.wait(ranks[1]) == 0);
  job.assert_error({"rank 0 of 2 is local rank 0, over shm", "rank 1 of 2 is local rank 1"}, {}, 0);
}

TEST_CASE("mixed collectives with random sizes and delays give no wrong value") {
  const char* given = std::getenv("TESSERA_SOAK_LENGTH");
  const int64_t length = given != nullptr ? std::stoll(given) : 4000;
  for (const auto& [ranks, backend, count] :
       {std::tuple(8, "shm", length), {2, "shm", length}, {3, "gloo", length / 8}}) {
    Processes job;
    job.run(fmt::format("'{}' run -n {} '{}/soak' {} {}", kTessera, ranks, TESSERA_BIN_DIR, backend,
                        count));
    CHECK(count_in(job.log(), fmt::format("{} collectives on {} ranks", count, ranks)) == 1);
  }
}

}  // namespace tessera::testing
