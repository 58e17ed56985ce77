#include "support/common.h"
#include "support/metrics.h"
#include "support/processes.h"

namespace tessera::testing {
namespace {

/// Namespaces with a name, a network and a small /dev/shm of their own. They have no route to
/// anywhere else, and end with the process that holds them.
struct Host {
  Host(Processes& job, const std::string& name, const std::string& shm_size = "64m")
      : holder(job.start(fmt::format(
            "unshare --net --uts --mount sh -ec 'hostname {0}; ip link set lo up; "
            "echo 127.0.0.1 localhost > hosts-{0}; echo 192.0.2.1 alpha >> hosts-{0}; "
            "echo 192.0.2.2 beta >> hosts-{0}; echo 127.0.0.1 solo >> hosts-{0}; "
            "echo ::ffff:192.0.2.1 alpha >> hosts-{0}; echo ::ffff:192.0.2.2 beta >> hosts-{0}; "
            "mount --bind hosts-{0} /etc/hosts; mount -t tmpfs -o size={1} tmpfs /dev/shm; "
            "touch {0}; exec sleep 900'",
            name, shm_size))) {
    job.wait_until([&] { return exists(job.folder / name) || !is_running(holder); });
    REQUIRE_MESSAGE(is_running(holder), "these tests need root and iproute2. ", job.log());
  }

  std::string run(const std::string& command) const {
    return fmt::format("nsenter -t {} --net --uts --mount --wd env {}", holder, command);
  }

  pid_t holder;
};

struct TwoHosts {
  explicit TwoHosts(Processes& job) : alpha(job, "alpha", "64k"), beta(job, "beta", "64k") {
    job.run(
        alpha.run(fmt::format("ip link add wire type veth peer name wire netns {}", beta.holder)));
    job.run(alpha.run("sh -ec 'ip addr add 192.0.2.1/24 dev wire; ip link set wire up'"));
    job.run(beta.run("sh -ec 'ip addr add 192.0.2.2/24 dev wire; ip link set wire up'"));
  }

  std::string launch(int node, const std::string& rest) const {
    return (node == 0 ? alpha : beta)
        .run(fmt::format("'{}' run --nnodes 2 --node-rank {} --master-addr 192.0.2.1 "
                         "--master-port 29500 {}",
                         kTessera, node, rest));
  }

  Host alpha;
  Host beta;
};

constexpr int kSteps = 6;

struct Training : Processes {
  Training() {
    fs::copy_file(TESSERA_SOURCE_DIR "/tests/hosts/hosts_test.cpp", folder / "text.txt");
  }

  static std::string command(const std::string& flags, int steps = kSteps) {
    return fmt::format(
        "'{}' train --data text.txt --batch 4 --seq 16 --steps {} --threads 1 "
        "--metrics metrics.jsonl {}",
        kTessera, steps, flags);
  }

  std::map<int, double> losses() const {
    std::map<int, double> by_step;
    for (const auto& entry : Metrics::read(folder / "metrics.jsonl")) {
      by_step[entry.at("step")] = entry.at("loss");
    }
    return by_step;
  }

  void assert_losses_of_one_process() const {
    static const auto expected = [] {
      Training alone;
      alone.run(command(""));
      return alone.losses();
    }();
    const auto actual = losses();
    INFO(log());
    REQUIRE(actual.size() == kSteps);
    for (const auto& [step, loss] : actual) {
      CHECK(std::abs(loss / expected.at(step) - 1) < 1e-5);
    }
  }
};

const std::string kTorchrun = "torchrun --standalone --no-python --nproc-per-node 2 ";
const std::string kMpirun = "mpirun --allow-run-as-root --oversubscribe -n 2 ";
/// Each rank is process 1 of its own namespace.
const std::string kRanksInContainers = fmt::format(
    "'{}' run -n 2 sh -c 'exec unshare --pid --kill-child --mount-proc \"$0\" none -1 auto 900' "
    "'{}'",
    kTessera, kFaultyRank);

}  // namespace

TEST_CASE("torchrun and mpirun train to the losses of one process, and a killed rank is named") {
  for (const auto& launcher : {kTorchrun, kMpirun}) {
    CAPTURE(launcher);
    Training training;
    training.run(Host(training, "solo").run(launcher + Training::command("--tp 2")));
    training.assert_losses_of_one_process();
    CHECK(count_in(training.log(), "backend shm") == 1);

    Processes job;
    const pid_t process = job.start(
        Host(job, "solo").run(fmt::format("{}'{}' loop -1 auto 900", launcher, kFaultyRank)));
    kill(job.ready_ranks(2)[1], SIGKILL);
    CHECK(job.wait(process) != 0);
    CHECK_MESSAGE(count_in(job.log(), "error: rank 1 on solo: was killed or crashed") == 1,
                  job.log());
    CHECK(count_in(job.log(), "error: rank") == 1);
  }
}

TEST_CASE("a killed torchrun leaves no rank") {
  Processes job;
  const pid_t process = job.start(
      Host(job, "solo").run(fmt::format("{}'{}' loop -1 auto 900", kTorchrun, kFaultyRank)));
  const auto ranks = job.ready_ranks(2);
  kill(process, SIGKILL);
  job.wait_until([&] { return std::ranges::none_of(ranks, is_running); });
  job.assert_error({"the launcher on solo was killed"});
}

TEST_CASE("two hosts train to the losses of one process") {
  Training training;
  const TwoHosts hosts(training);
  const auto rest = "-n 2 " + Training::command("--dp-shard 2 --tp 2");
  const pid_t second = training.start(hosts.launch(1, rest));
  training.run(hosts.launch(0, rest));
  CHECK(training.wait(second) == 0);
  training.assert_losses_of_one_process();
  training.assert_error({"backend gloo"}, {"Note", "[W"}, 0);
}

TEST_CASE("after a host's rank is killed, both hosts go on from the last checkpoint") {
  Training training;
  const TwoHosts hosts(training);
  // The first attempt's rank 1 is killed when it has saved half of the steps.
  const auto* flags = "--dp-shard 2 --checkpoint saved";
  write_file(training.folder / "attempt",
             fmt::format("[ $TORCHELASTIC_RESTART_COUNT = 0 ] || exec {}\n"
                         "{} && [ $RANK = 1 ] && kill -KILL $$\n"
                         "exec sleep 900\n",
                         Training::command(flags), Training::command(flags, kSteps / 2)));
  const auto* rest = "-n 1 --max-restarts 1 sh attempt";
  const pid_t second = training.start(hosts.launch(1, rest));
  training.run(hosts.launch(0, rest));
  CHECK(training.wait(second) == 0);
  training.assert_losses_of_one_process();
  training.assert_error(
      {"Restart 1 of 1, after rank 1 on beta: killed by signal 9", "Resumed after step 3"}, {}, 0);
}

TEST_CASE("one mesh uses shared memory and Gloo, and each side of a cut link names the other") {
  Processes job;
  const TwoHosts hosts(job);
  const auto rest = fmt::format("-n 2 '{}' loop -1 auto 4", kFaultyRank);
  const std::array launchers{job.start(hosts.launch(0, rest)), job.start(hosts.launch(1, rest))};
  for (const pid_t rank : job.ready_ranks(4)) {
    CHECK(count_in(read_file(fmt::format("/proc/{}/maps", rank)), "/memfd:tessera-") == 1);
  }
  job.run(hosts.beta.run("ip link set wire down"));
  CHECK(job.wait(launchers[0]) == 1);
  CHECK(job.wait(launchers[1]) == 1);
  job.assert_error({"error: ranks 2, 3 on beta: frozen, or cut off", "timed out after 4 s",
                    "error: rank 0 on alpha: frozen, or cut off"},
                   {}, /*times=*/2);
}

TEST_CASE("ranks in separate containers of one host fall back to Gloo and say so") {
  Processes job;
  job.run(Host(job, "solo").run(kRanksInContainers));
  job.assert_error({"Note: ranks 0, 1 use Gloo", "local rank 1, over gloo"}, {}, 0);
}

TEST_CASE("ranks with one process id and one /dev/shm all start OpenMP") {
  for (const std::string obstacle : {
           // OpenMP's mark stays blank for long enough that the other rank would read it.
           "LD_PRELOAD='" TESSERA_SLOW_SHM "' ",
           // A process was killed before it had written its mark.
           R"(sh -c 'touch /dev/shm/__KMP_REGISTERED_LIB_1_0; exec "$@"' sh )",
       }) {
    Processes job;
    job.run(Host(job, "solo").run(obstacle + kRanksInContainers));
    job.assert_error({"rank 0 of 2", "rank 1 of 2"}, {"OMP"}, 0);
  }
}

TEST_CASE("a rank starts though another program keeps /dev/shm locked") {
  Processes job;
  job.run(Host(job, "solo").run(fmt::format("flock /dev/shm '{}' none -1 auto 900", kFaultyRank)));
  job.assert_error({"rank 0 of 1"}, {}, 0);
}

}  // namespace tessera::testing
