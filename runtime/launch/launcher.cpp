#include <numeric>

#include <tessera/runtime/job/rendezvous.h>
#include <tessera/runtime/job/stop_signals.h>
#include <tessera/runtime/job/terminal.h>
#include <tessera/runtime/launch/launcher.h>
#include <tessera/runtime/launch/local_ranks.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/openmp.h>

namespace tessera::detail {
namespace {

using namespace std::chrono_literals;
using Strings = std::vector<std::string>;

/// How long the ranks of a failed job get to say why, and to end by themselves.
constexpr auto kTimeToSettle = 500ms;
const char* const kSignalled = "signalled";

bool was_signalled() {
  return StopSignals::last() != 0;
}

/// The launchers of all nodes during one attempt. They share failures, those of programs that never
/// join a World too, and end together. Ranks start without waiting for them to meet.
class Nodes {
 public:
  Nodes(const LaunchOptions& options, int attempt)
      : identity_{
            .noun = "node",
            .index = options.node_rank,
            .count = options.nodes,
            .timeout = options.timeout,
            .version = fmt::format("{} and -n {} --nnodes {} --max-restarts {}", library_versions(),
                                   options.ranks, options.nodes, options.max_restarts)} {
    if (options.nodes > 1) {
      rendezvous_ =
          std::make_unique<Rendezvous>(RendezvousOptions{identity_,
                                                         {options.master_addr, options.master_port},
                                                         fmt::format("tessera/nodes/{}", attempt)});
    }
  }

  ~Nodes() {
    if (watch_) {
      watch_->leave();
      if (contact_->hub) {
        contact_->hub->wait_until_alone(kTimeToSettle);
      }
    }
  }

  /// The job's failure, as all nodes know it.
  std::optional<std::string> failure(std::chrono::milliseconds wait = {}) {
    if (rendezvous_) {
      connect(wait);
    }
    have_met_ = joined_.valid() && joined_.wait_for(0s) == std::future_status::ready;
    return watch_ ? watch_->failure(wait) : unreachable_;
  }

  bool have_met() const { return have_met_; }

  void fail(const std::string& cause) {
    own_failure_ = cause;
    if (watch_) {
      watch_->fail(cause);
    }
  }

  /// Waits until the ranks of all nodes have ended, or `give_up` holds. Says whether they have, and
  /// no other launcher has been told to stop.
  bool end_together(const std::function<bool()>& give_up) {
    for (failure(); rendezvous_ && !give_up();) {
      failure(kWaitTick);
    }
    if (!watch_) {
      return identity_.count == 1;
    }
    auto reply = gather("ended", "to end", was_signalled() ? kSignalled : "");
    for (RunningClock clock; reply.wait_for(kWaitTick) != std::future_status::ready;) {
      const bool is_overdue = clock.elapsed() > identity_.timeout;
      if (give_up() || (is_overdue && failure())) {
        return false;
      }
      if (is_overdue && !have_met_) {
        fail(watch_->explain(0, identity_.timeout).value_or("a node is late or missing."));
      }
    }
    const auto answer = reply.get();
    return !answer.denial && std::ranges::count(answer.texts, kSignalled) == 0;
  }

 private:
  std::future<Watch::Answer> gather(const std::string& key, const std::string& what,
                                    const std::string& text = "") {
    Ranks everyone(identity_.count);
    std::iota(everyone.begin(), everyone.end(), 0);
    return watch_->gather(key, everyone, what, text);
  }

  void connect(std::chrono::milliseconds wait) {
    try {
      contact_ = rendezvous_->poll(wait);
    } catch (const std::exception& error) {
      unreachable_ = message_of(error);
    }
    if (contact_ || unreachable_) {
      rendezvous_.reset();
    }
    if (contact_) {
      const WaitStatus joining{.what = "to join the job", .gathering = "joined"};
      const auto status = [this, joining] {
        return have_met_ ? RankStatus() : RankStatus{"", {joining}};
      };
      watch_ = std::make_unique<Watch>(identity_, std::move(contact_->hub_socket), contact_->token,
                                       Watch::Hooks{status});
      joined_ = gather(joining.gathering, joining.what);
      if (own_failure_) {
        watch_->fail(*own_failure_);
      }
    }
  }

  Identity identity_;
  std::atomic<bool> have_met_ = false;
  std::unique_ptr<Rendezvous> rendezvous_;
  std::unique_ptr<Contact> contact_;
  std::unique_ptr<Watch> watch_;
  std::future<Watch::Answer> joined_;
  std::optional<std::string> own_failure_;
  std::optional<std::string> unreachable_;
};

Strings variables_of(const LaunchOptions& options, int local, int attempt) {
  Strings variables{fmt::format("RANK={}", options.node_rank * options.ranks + local),
                    fmt::format("WORLD_SIZE={}", options.nodes * options.ranks),
                    fmt::format("LOCAL_RANK={}", local),
                    fmt::format("LOCAL_WORLD_SIZE={}", options.ranks),
                    fmt::format("GROUP_RANK={}", options.node_rank),
                    fmt::format("MASTER_ADDR={}", options.master_addr),
                    fmt::format("MASTER_PORT={}", options.master_port),
                    fmt::format("TORCHELASTIC_RESTART_COUNT={}", attempt),
                    fmt::format("TORCHELASTIC_MAX_RESTARTS={}", options.max_restarts),
                    "TORCHELASTIC_USE_AGENT_STORE=True"};
  std::ranges::copy(options.environment, std::back_inserter(variables));
  return variables;
}

std::optional<LaunchFailure> supervise(LocalRanks& ranks, Nodes& nodes) {
  while (ranks.any_running() && !ranks.failure() && !nodes.failure()) {
    if (const int number = StopSignals::take()) {
      ranks.signal_all(number);
    }
    ranks.poll();
  }
  for (RunningClock clock; ranks.any_running() && clock.elapsed() < kTimeToSettle;) {
    ranks.poll();
  }
  auto failure = ranks.failure();
  // Tells the other nodes before the ranks are killed, or they would take the kill for the cause.
  if (failure) {
    nodes.fail(failure->cause);
    nodes.failure(kTimeToSettle);
  }
  return failure;
}

std::optional<LaunchFailure> run_ranks(const Strings& command, const LaunchOptions& options,
                                       int attempt, Nodes& nodes) {
  LocalRanks ranks;
  try {
    for (int local = 0; local < options.ranks; ++local) {
      ranks.start(options.node_rank * options.ranks + local, command,
                  variables_of(options, local, attempt));
    }
  } catch (const std::exception& error) {
    nodes.fail(fmt::format("node {} on {}: {}", options.node_rank, host_name(), message_of(error)));
    nodes.failure(kTimeToSettle);
    throw;
  }
  return supervise(ranks, nodes);
}

}  // namespace

std::optional<LaunchFailure> launch(const Strings& command, const LaunchOptions& given) {
  LaunchOptions options = given;
  TESSERA_CHECK(options.node_rank < options.nodes, "--node-rank {} must be below --nnodes {}.",
                options.node_rank, options.nodes);
  TESSERA_CHECK(options.nodes == 1 || options.master_port != 0,
                "several nodes need --master-addr and --master-port, the same on all of them.");
  // Node 0's store has two sockets for each rank while they connect.
  const int64_t all_ranks = int64_t{options.nodes} * options.ranks;
  reserve_open_files(options.node_rank == 0 ? 2 * all_ranks + 3 * int64_t{options.nodes - 1} : 0,
                     all_ranks);
  std::optional<StoreServer> server;
  if (options.node_rank == 0) {
    options.master_port = server.emplace(Endpoint{options.master_addr, options.master_port}).port;
  }
  start_openmp();
  const StopSignals signals(/*speaks=*/true);
  for (int attempt = 0;; ++attempt) {
    Nodes nodes(options, attempt);
    auto failure = run_ranks(command, options, attempt, nodes);
    const bool may_restart = attempt < options.max_restarts;
    RunningClock clock;
    const bool are_all_ready = nodes.end_together([&] {
      // Nodes that are only a little late still get to hear the cause.
      const bool is_over = (nodes.failure() || failure) && !may_restart;
      return clock.elapsed() > 2s ? is_over || was_signalled() : is_over && nodes.have_met();
    });
    // Prefers the cause that all nodes share if it names a rank, since that says what the rank was
    // doing. But a death by a signal is kept, since only this node knows the signal.
    if (const auto shared = nodes.failure(); shared && (!failure || shared->starts_with("rank"))) {
      if (!failure || failure->status <= 128) {
        failure = LaunchFailure{failure ? failure->status : 1, *shared};
      }
    }
    if (!failure || !may_restart || !are_all_ready || was_signalled()) {
      return failure;
    }
    tell_user(fmt::format("Restart {} of {}, after {}", attempt + 1, options.max_restarts,
                          failure->cause));
  }
}

}  // namespace tessera::detail
