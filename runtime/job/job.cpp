#include <filesystem>
#include <fstream>
#include <numeric>

#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <unistd.h>

#include <tessera/runtime/job/job.h>
#include <tessera/runtime/job/lifeline.h>
#include <tessera/runtime/job/rank_variables.h>
#include <tessera/runtime/job/rendezvous.h>
#include <tessera/runtime/job/terminal.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/signal_block.h>

namespace tessera::detail {

struct Job::Connections {
  RankVariables variables;
  pid_t process = getpid();
  std::optional<StoreServer> server;
  std::unique_ptr<Contact> contact;
  std::unique_ptr<Watch> watch;
};

namespace {

using namespace std::chrono_literals;

/// How long a rank has to unwind after the job has failed.
constexpr auto kTimeToUnwind = 1s;

std::atomic<Job*> current_job = nullptr;
std::atomic<bool> has_tried_to_connect = false;
std::terminate_handler previous_terminate = nullptr;

void print_cause(const std::string& cause) {
  tell_user("error: " + cause);
}

[[noreturn]] void end_process() {
  // A stuck thread may hold stdout's lock, so it is flushed only if the lock is free.
  if (ftrylockfile(stdout) == 0) {
    std::fflush(stdout);
  }
  std::_Exit(1);
}

void start_detached(std::function<void()> body) {
  const SignalBlock quiet;
  std::thread(std::move(body)).detach();
}

void when_closed(int socket, std::function<void()> action) {
  start_detached([socket, action = std::move(action)] {
    pollfd closed{.fd = socket, .events = POLLRDHUP};
    while (poll(&closed, 1, -1) <= 0) {
    }
    if ((closed.revents & POLLNVAL) == 0) {
      action();
    }
  });
}

void write_history(int64_t rank) {
  const std::filesystem::path folder = environment_variable("TESSERA_HISTORY_DIR");
  if (folder.empty()) {
    return;
  }
  std::error_code ignored;
  create_directories(folder, ignored);
  std::ofstream file(folder / fmt::format("rank-{}.txt", rank));
  for (const auto& line : Activity::get().history()) {
    file << line << '\n';
  }
  for (const auto& wait : Activity::get().status().waits) {
    file << fmt::format("waiting for {} {}\n",
                        wait.awaited.empty() ? "others" : name_ranks(wait.awaited), wait.what);
  }
}

void stop_rank(int64_t rank, const std::string& cause, bool speaks) {
  static std::once_flag once;
  std::call_once(once, [&] {
    start_detached([] {
      std::this_thread::sleep_for(kTimeToUnwind);
      end_process();
    });
    if (!Lifeline::send(cause) && speaks) {
      print_cause(cause);
    }
    write_history(rank);
    Activity::get().stop(cause);
  });
}

/// The terminate handler. Without it, an uncaught error would show only as an abort, and of
/// whichever rank threw first.
[[noreturn]] void report_uncaught() {
  try {
    if (const auto error = std::current_exception()) {
      std::rethrow_exception(error);
    }
  } catch (const std::exception& error) {
    Job::report(error);
    end_process();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the previous handler describes it
  }
  previous_terminate();
  std::abort();
}

Watch::Hooks hooks_of_rank(int64_t rank) {
  return {[] { return Activity::get().status(); },
          [rank](const std::string& cause, bool speaks) { stop_rank(rank, cause, speaks); },
          [](int64_t serial, int64_t other, const std::string& cause) {
            Activity::get().note_exit(serial, other, cause);
          }};
}

RendezvousOptions rendezvous_of(const RankVariables& variables, std::chrono::milliseconds timeout) {
  const bool is_local = variables.local_size == variables.size;
  return {{.noun = "rank",
           .index = variables.rank,
           .count = variables.size,
           .timeout = timeout,
           .version = fmt::format("{} and a world of {}", library_versions(), variables.size),
           .per_node = variables.node && !is_local ? variables.local_size.value_or(0) : 0},
          variables.master,
          "tessera/ranks/" + variables.job,
          is_local,
          /*has_lasting_store=*/variables.has_store,
          [](const std::string& cause) {
            if (Lifeline::inherited() < 0) {
              print_cause(cause);
            }
          }};
}

Ranks those_named(const Ranks& ranks, const std::vector<std::string>& names,
                  const std::string& name) {
  Ranks found;
  for (size_t index = 0; index < ranks.size(); ++index) {
    if (names[index] == name) {
      found.push_back(ranks[index]);
    }
  }
  return found;
}

std::string attribute(const std::string& message, int64_t rank) {
  auto& activity = Activity::get();
  return activity.blame_in(message).value_or(
      fmt::format("rank {} on {}: {}{}", rank, host_name(), message,
                  mention_last(activity.status().last_collective)));
}

}  // namespace

std::string name_ranks(const Ranks& ranks) {
  return fmt::format("{} {}", ranks.size() == 1 ? "rank" : "ranks", fmt::join(ranks, ", "));
}

Job::Job(std::chrono::milliseconds timeout) : connections_(std::make_unique<Connections>()) {
  has_tried_to_connect = true;
  const auto& variables = connections_->variables = read_rank_variables();
  rank = variables.rank;
  size = variables.size;
  node = fmt::format("{}/{}", host_name(), variables.node.value_or(0));
  if (Lifeline::inherited() >= 0) {
    when_closed(Lifeline::inherited(), end_process);
  }
  if (size == 1) {
    store = c10::make_intrusive<c10d::HashStore>();
    return;
  }
  // Rank 0's hub has a socket for each rank, and so has a store.
  reserve_open_files(rank == 0 ? size * (variables.has_store ? 1 : 3) : 0, size);
  if (rank == 0 && !variables.has_store) {
    connections_->server.emplace(variables.master);
  }
  const auto options = rendezvous_of(variables, timeout);
  auto& contact = connections_->contact;
  for (Rendezvous rendezvous(options); !contact;) {
    contact = rendezvous.poll(kWaitTick);
  }
  store = contact->store;
  address = contact->address;
  connections_->watch = std::make_unique<Watch>(options.identity, std::move(contact->hub_socket),
                                                contact->token, hooks_of_rank(rank));
  auto& watch = *connections_->watch;
  Activity::get().set_explain(std::bind_front(&Watch::explain, &watch));
  if (rank == 0 && variables.has_store && Lifeline::inherited() < 0) {
    when_closed(contact->store_socket.get(), [&watch] {
      watch.fail(fmt::format("the launcher on {} {}.", host_name(), kVanished));
    });
  } else {
    contact->store_socket = Descriptor();
  }
  previous_terminate = std::set_terminate(report_uncaught);
  on_exit([](int status, void* job) { static_cast<Job*>(job)->leave(status); }, this);
}

Job::~Job() = default;

Job& Job::get(std::chrono::milliseconds timeout) {
  // Never destroyed: tensors in static storage may outlive any other static.
  static Job* const job = [&] {
    if (current_job == nullptr) {
      current_job = new Job(timeout);
    }
    current_job.load()->meet_all_ranks(timeout);
    return current_job.load();
  }();
  return *job;
}

Job* Job::current() {
  return current_job;
}

bool Job::is_launched() {
  return has_rank_variables();
}

void Job::meet_all_ranks(std::chrono::milliseconds timeout) {
  Ranks everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  auto hosts = exchange("hosts", everyone, host_name(), timeout, "join the job");
  local_rank = connections_->variables.local_rank.value_or(
      std::count(hosts.begin(), hosts.begin() + rank, hosts[rank]));
  local_size = connections_->variables.local_size.value_or(std::ranges::count(hosts, hosts[rank]));
  auto neighbours = those_named(everyone, hosts, host_name());
  Activity::get().set_hosts(std::move(hosts));
  // Different machines may share a host name, so the launcher's node number is compared too.
  neighbours = those_named(
      neighbours, exchange("nodes/" + host_name(), neighbours, node, timeout, "join the job"),
      node);
  share =
      share_of_host(exchange("views/" + node, neighbours, view_of_host(), timeout, "join the job"),
                    std::ranges::find(neighbours, rank) - neighbours.begin());
}

std::vector<std::string> Job::exchange(const std::string& key, const Ranks& ranks,
                                       const std::string& value, std::chrono::milliseconds timeout,
                                       std::string_view purpose) {
  if (ranks.size() == 1) {
    return {value};
  }
  const auto what = fmt::format("to {}", purpose);
  auto reply = connections_->watch->gather(key, ranks, what, value);
  std::optional<Wait> wait;
  while (reply.wait_for(kWaitTick) != std::future_status::ready) {
    if (!wait) {
      wait.emplace(WaitStatus{.what = what, .gathering = key, .is_exact = true}, timeout);
    }
    wait->check({});
  }
  auto answer = reply.get();
  if (answer.denial) {
    Activity::get().blame(Activity::get().failure().value_or(*answer.denial));
  }
  return std::move(answer.texts);
}

void Job::report(const std::exception& error) {
  std::string cause = message_of(error);
  try {
    if (is_launched()) {
      cause = attribute(cause, read_rank_variables().rank);
      // Joins the job just to report. Without our launcher, only the hub can make sure that an
      // error that every rank has is printed once.
      if (!has_tried_to_connect && Lifeline::inherited() < 0) {
        current_job = new Job(2s);
      }
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first error matters more
  }
  if (auto* job = current(); job != nullptr && job->connections_->watch) {
    job->fail_with(cause);
  } else if (!is_launched() || !Lifeline::send(cause)) {
    print_cause(cause);
  }
}

void Job::fail_with(const std::string& cause) {
  std::fflush(stdout);
  connections_->watch->fail(cause);
  if (!connections_->watch->failure(1s)) {
    stop_rank(rank, cause, /*speaks=*/true);
  }
  // Keeps the hub running a little longer, since ranks that are still starting can learn the cause
  // only from it.
  if (const auto& hub = connections_->contact->hub) {
    hub->wait_until_alone(kTimeToUnwind - 200ms);
  }
}

void Job::leave(int status) {
  if (getpid() != connections_->process) {
    return;
  }
  if (status != 0) {
    if (!Activity::get().failure()) {
      fail_with(attribute(fmt::format("{}{}", kExitedWith, status), rank));
    }
    return;
  }
  std::fflush(nullptr);
  connections_->watch->leave();
  const auto& hub = connections_->contact->hub;
  while (hub && !hub->wait_until_alone(kWaitTick) && !Activity::get().failure()) {
  }
  if (hub && connections_->watch->failure(hub->has_failed() ? 1s : 0s)) {
    end_process();
  }
}

}  // namespace tessera::detail
