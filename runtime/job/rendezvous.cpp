#include <filesystem>
#include <sstream>

#include <sys/resource.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <torch/version.h>

#include <tessera/runtime/job/rendezvous.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/signal_block.h>
#include <tessera/version.h>

namespace tessera::detail {

using namespace std::chrono_literals;

std::string library_versions() {
  return fmt::format("Tessera {} with LibTorch {}", kVersion, TORCH_VERSION);
}

void reserve_open_files(int64_t sockets, int64_t ranks) {
  // For the store's event loop, listeners, shared memory, and the files of the program itself.
  constexpr int64_t kOthers = 24;
  std::error_code unknown;
  const int64_t open =
      std::distance(std::filesystem::directory_iterator("/proc/self/fd", unknown), {});
  const auto needed = static_cast<rlim_t>(open + sockets + kOthers);
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  TESSERA_CHECK(limit.rlim_max >= needed,
                "a job of {} ranks needs {} open files in one process, but the limit is {}. Raise "
                "it with `ulimit -n`.",
                ranks, needed, limit.rlim_max);
  if (limit.rlim_cur < 2 * needed) {
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
  }
}

// TCPStore would listen on every interface, so it is handed a socket that is already bound.
StoreServer::StoreServer(const Endpoint& endpoint) {
  auto socket = listen_on(endpoint);
  const auto bound = local_endpoint(socket);
  port = bound.port;
  const SignalBlock quiet;
  store = c10::make_intrusive<c10d::TCPStore>(
      bound.address, c10d::TCPStoreOptions{.port = static_cast<uint16_t>(port),
                                           .isServer = true,
                                           .waitWorkers = false,
                                           .masterListenFd = socket.release()});
}

StoreServer::~StoreServer() = default;

Contact::Contact() = default;
Contact::~Contact() = default;

struct Rendezvous::Progress {
  explicit Progress(RendezvousOptions options) : options(std::move(options)) {}

  void set_obstacle(std::string text) {
    const std::scoped_lock lock(mutex);
    obstacle = std::move(text);
  }

  void pause(std::chrono::milliseconds& length) const {
    TESSERA_CHECK(!is_abandoned, "the rendezvous was given up.");
    std::this_thread::sleep_for(length);
    length = std::min(length * 2, 20ms);
  }

  /// Retries until the endpoint accepts. c10d would retry too, but slowly, and with a stack trace
  /// for each failure.
  Descriptor connect(const std::function<Endpoint()>& locate, std::string_view advice) {
    std::string reason = "no answer";
    for (auto length = 1ms;; pause(length)) {
      const auto endpoint = locate();
      set_obstacle(fmt::format("to listen at {}:{} ({}). {}", endpoint.address, endpoint.port,
                               reason, advice));
      if (auto socket = try_connect(endpoint, reason)) {
        return socket;
      }
    }
  }

  /// Whether `hub` belongs to an earlier program of the job, which this member has left. If so, it
  /// first waits for that hub to end. A hub that does not answer may be a failed attempt's, and is
  /// given up when the store names another.
  bool outlasts(Descriptor hub, const Contact& contact) {
    PacketSocket socket(std::move(hub));
    socket.send({"knock", contact.token, std::to_string(options.identity.index)});
    bool has_left = false;
    for (auto length = 1ms; socket.is_open(); pause(length)) {
      if (!socket.pump().empty()) {
        has_left = true;
        set_obstacle("to end the program that it is still running.");
      }
      if (!has_left && !contact.store->get_to_str("hub").ends_with(contact.token)) {
        break;
      }
    }
    return has_left;
  }

  /// The address from which this host reaches the store is one at which the others can reach it.
  std::string choose_address(const Descriptor& store_socket) const {
    if (options.is_local) {
      return "127.0.0.1";
    }
    const char* names = std::getenv("GLOO_SOCKET_IFNAME");
    const std::string list = names != nullptr ? names : "";
    const auto chosen = interface_address(list.substr(0, list.find(',')));
    return chosen.empty() ? local_endpoint(store_socket).address : chosen;
  }

  /// Null if the hub was that of an earlier program.
  std::unique_ptr<Contact> meet() {
    const auto& [address, port] = options.master;
    auto contact = std::make_unique<Contact>();
    contact->store_socket = connect([&] { return options.master; },
                                    "Is it started, with the same master address and port?");
    contact->address = choose_address(contact->store_socket);
    set_obstacle(fmt::format("to appear in the store at {}:{}.", address, port));
    contact->store = c10::make_intrusive<c10d::PrefixStore>(
        options.prefix,
        c10::make_intrusive<c10d::TCPStore>(
            address, c10d::TCPStoreOptions{.port = static_cast<uint16_t>(port),
                                           .waitWorkers = false,
                                           .timeout = options.identity.timeout + 1min}));
    if (options.identity.index == 0) {
      contact->hub = std::make_unique<Hub>(options.identity, contact->address, options.announce);
      const auto& own = contact->hub->endpoint();
      contact->store->set("hub",
                          fmt::format("{} {} {}", own.address, own.port, contact->hub->token()));
    }
    for (auto length = 1ms; !contact->store->check({"hub"});) {
      pause(length);
    }
    const auto connect_to_hub = [&] {
      return connect(
          [&] {
            Endpoint hub;
            std::istringstream(contact->store->get_to_str("hub")) >> hub.address >> hub.port >>
                contact->token;
            return hub;
          },
          "If that is not its address on this network, set GLOO_SOCKET_IFNAME on its host.");
    };
    if (!contact->hub && outlasts(connect_to_hub(), *contact)) {
      return nullptr;
    }
    contact->hub_socket = connect_to_hub();
    contact->store = c10::make_intrusive<c10d::PrefixStore>(contact->token, contact->store);
    return contact;
  }

  std::unique_ptr<Contact> run() {
    for (auto length = 20ms;; pause(length)) {
      try {
        if (auto contact = meet()) {
          return contact;
        }
      } catch (const c10::DistNetworkError&) {
        if (options.has_lasting_store) {
          throw;
        }
      }
    }
  }

  const RendezvousOptions options;
  std::atomic<bool> is_abandoned = false;
  std::mutex mutex;
  std::string obstacle;
};

Rendezvous::Rendezvous(const RendezvousOptions& options) {
  const auto progress = std::make_shared<Progress>(options);
  // Dropping this handle tells the thread to stop.
  progress_ = {progress.get(), [progress](Progress*) { progress->is_abandoned = true; }};
  std::packaged_task<std::unique_ptr<Contact>()> task([progress] { return progress->run(); });
  contact_ = task.get_future();
  const SignalBlock quiet;
  std::thread(std::move(task)).detach();
}

std::unique_ptr<Contact> Rendezvous::poll(std::chrono::milliseconds wait) {
  const auto& identity = progress_->options.identity;
  if (contact_.wait_for(wait) == std::future_status::ready) {
    return contact_.get();
  }
  if (clock_.elapsed() < identity.patience()) {
    return nullptr;
  }
  const std::scoped_lock lock(progress_->mutex);
  Activity::get().blame(
      fmt::format("{} 0{}: late or missing. The others timed out after {} s waiting for it {}",
                  identity.noun, identity.per_node > 0 ? " on node 0" : "",
                  in_seconds(identity.patience()), progress_->obstacle));
}

}  // namespace tessera::detail
