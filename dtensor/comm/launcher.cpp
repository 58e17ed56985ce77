#include <atomic>
#include <csignal>
#include <map>
#include <thread>

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <unistd.h>

#include <tessera/dtensor/comm/job.h>
#include <tessera/dtensor/comm/launcher.h>
#include <tessera/dtensor/support/error.h>

namespace tessera::detail {
namespace {

using namespace std::chrono_literals;
using Strings = std::vector<std::string>;

std::atomic<int> received_signal = 0;

/// Catches a signal while it lives, so that the launcher can pass it on and keep waiting.
class SignalTrap {
 public:
  explicit SignalTrap(int number)
      : number_(number), previous_(std::signal(number, [](int got) { received_signal = got; })) {}
  ~SignalTrap() { std::signal(number_, previous_); }

 private:
  int number_;
  void (*previous_)(int);
};

std::vector<char*> pointers_to(Strings& strings) {
  std::vector<char*> pointers;
  for (auto& text : strings) {
    pointers.push_back(text.data());
  }
  pointers.push_back(nullptr);
  return pointers;
}

Strings with_inherited(Strings variables) {
  const Strings own = variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view inherited(*entry);
    const auto name = inherited.substr(0, inherited.find('=') + 1);
    if (std::ranges::none_of(own, [&](const auto& text) { return text.starts_with(name); })) {
      variables.emplace_back(inherited);
    }
  }
  return variables;
}

pid_t spawn(Strings command, Strings environment) {
  const auto arguments = pointers_to(command);
  const auto variables = pointers_to(environment);
  // The pipe closes on exec, so anything that comes through it is the reason why exec failed.
  std::array<int, 2> pipe{};
  TESSERA_CHECK(pipe2(pipe.data(), O_CLOEXEC) == 0, "cannot start a rank: {}", strerror(errno));
  const pid_t parent = getpid();
  const pid_t child = fork();
  int error = errno;
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() == parent) {
      execvpe(arguments[0], arguments.data(), variables.data());
    }
    error = errno;
    _exit(write(pipe[1], &error, sizeof(error)) < 0 ? 126 : 127);
  }
  close(pipe[1]);
  const bool started = child > 0 && read(pipe[0], &error, sizeof(error)) == 0;
  close(pipe[0]);
  if (!started && child > 0) {
    waitpid(child, nullptr, 0);
  }
  TESSERA_CHECK(started, "cannot run \"{}\": {}", command[0], strerror(error));
  return child;
}

/// The ranks that are still running. Whatever is left at the end is killed.
class Children {
 public:
  ~Children() {
    signal_all(SIGKILL);
    for (const auto& [rank, process] : running_) {
      waitpid(process, nullptr, 0);
    }
  }

  void add(int rank, pid_t process) { running_[rank] = process; }
  bool any() const { return !running_.empty(); }

  void signal_all(int number) const {
    for (const auto& [rank, process] : running_) {
      kill(process, number);
    }
  }

  /// Forgets the ranks that have ended, up to the first that failed.
  std::optional<LaunchFailure> reap() {
    for (auto entry = running_.begin(); entry != running_.end();) {
      int status = 0;
      const auto [rank, process] = *entry;
      if (waitpid(process, &status, WNOHANG) == 0) {
        ++entry;
        continue;
      }
      entry = running_.erase(entry);
      if (WIFSIGNALED(status)) {
        const int number = WTERMSIG(status);
        return {{128 + number, fmt::format("rank {}: killed by signal {} ({})", rank, number,
                                           strsignal(number))}};
      }
      if (const int code = WEXITSTATUS(status); code != 0) {
        return {{code, fmt::format("rank {}: exited with status {}", rank, code)}};
      }
    }
    return std::nullopt;
  }

 private:
  std::map<int, pid_t> running_;
};

std::optional<LaunchFailure> supervise(Children& children, c10d::Store& store) {
  for (int64_t turn = 1; children.any(); ++turn) {
    if (auto failure = children.reap()) {
      // The rank may have said why it failed, or have been stopped by another's failure.
      if (!publish_failure(store, failure->cause)) {
        std::this_thread::sleep_for(published_failure(store) ? 0ms : 100ms);
        failure->cause = published_failure(store).value_or(failure->cause);
      }
      return failure;
    }
    if (const auto cause = turn % 50 == 0 ? published_failure(store) : std::nullopt) {
      return {{1, *cause}};
    }
    if (const int number = received_signal.exchange(0)) {
      children.signal_all(number);
    }
    std::this_thread::sleep_for(10ms);
  }
  return std::nullopt;
}

/// Node 0 serves the store, so it leaves last.
void leave_together(c10d::Store& store, const LaunchOptions& options, bool failed) {
  store.add("nodes-done", 1);
  const auto deadline = std::chrono::steady_clock::now() + (failed ? 2s : 300s);
  while (options.node_rank == 0 && store.add("nodes-done", 0) < options.nodes &&
         received_signal == 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(20ms);
  }
}

}  // namespace

std::optional<LaunchFailure> launch(const Strings& command, const LaunchOptions& options) {
  TESSERA_CHECK(options.node_rank < options.nodes, "--node-rank {} must be below --nnodes {}.",
                options.node_rank, options.nodes);
  TESSERA_CHECK(options.nodes == 1 || options.master_port != 0,
                "several nodes need --master-addr and --master-port, the same on all of them.");
  std::optional<StoreServer> server;
  if (options.node_rank == 0) {
    server.emplace(options.master_addr, options.master_port);
  }
  const int port = server ? server->port : options.master_port;
  const auto store = server ? server->store : connect_to_store(options.master_addr, port, 5min);
  const SignalTrap interrupt(SIGINT);
  const SignalTrap terminate(SIGTERM);
  std::optional<LaunchFailure> failure;
  {
    Children children;
    for (int local = 0; local < options.ranks; ++local) {
      const int rank = options.node_rank * options.ranks + local;
      Strings variables{fmt::format("RANK={}", rank),
                        fmt::format("WORLD_SIZE={}", options.nodes * options.ranks),
                        fmt::format("LOCAL_RANK={}", local),
                        fmt::format("LOCAL_WORLD_SIZE={}", options.ranks),
                        fmt::format("GROUP_RANK={}", options.node_rank),
                        fmt::format("MASTER_ADDR={}", options.master_addr),
                        fmt::format("MASTER_PORT={}", port),
                        fmt::format("{}=1", kLauncherVariable),
                        "TORCHELASTIC_USE_AGENT_STORE=True"};
      std::ranges::copy(options.environment, std::back_inserter(variables));
      children.add(rank, spawn(command, with_inherited(variables)));
    }
    failure = supervise(children, *store);
  }
  leave_together(*store, options, failure.has_value());
  return failure;
}

}  // namespace tessera::detail
