#include <charconv>
#include <thread>

#include <netdb.h>
#include <netinet/in.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <unistd.h>

#include <tessera/dtensor/comm/job.h>
#include <tessera/dtensor/support/error.h>

namespace tessera::detail {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

const char* const kFailureKey = "failure";
const char* const kLeftKey = "left";
Job* current_job = nullptr;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

int64_t number_variable(const char* name, std::optional<int64_t> fallback = std::nullopt) {
  const std::string text = variable(name);
  if (text.empty() && fallback) {
    return *fallback;
  }
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  TESSERA_CHECK(error == std::errc() && end == text.data() + text.size() && value >= 0,
                "World: {} must be a whole number, but is \"{}\". Start ranks with `tessera run` "
                "or torchrun, which set it.",
                name, text);
  return value;
}

/// torchrun keeps its store across restarts, so each attempt has keys of its own.
StorePtr with_prefix(StorePtr store) {
  const auto attempt = number_variable("TORCHELASTIC_RESTART_COUNT", 0);
  return c10::make_intrusive<c10d::PrefixStore>(fmt::format("tessera/{}", attempt),
                                                std::move(store));
}

/// TCPStore would listen on every interface, so it is handed a socket that is already bound.
int listen_on(const std::string& address, int& port) {
  const addrinfo hints{.ai_family = address.find(':') == std::string::npos ? AF_INET : AF_INET6,
                       .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int status = getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found);
  TESSERA_CHECK(status == 0, "cannot resolve \"{}\": {}", address, gai_strerror(status));
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  const int socket = ::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int enabled = 1;
  setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &enabled, sizeof(enabled));
  if (bind(socket, found->ai_addr, found->ai_addrlen) != 0 || listen(socket, SOMAXCONN) != 0) {
    const std::string reason = std::strerror(errno);
    close(socket);
    fail("cannot listen on {}:{}: {}", address, port, reason);
  }
  // The port has the same place in IPv4 and IPv6 addresses.
  sockaddr_in6 bound{};
  socklen_t length = sizeof(bound);
  getsockname(socket, reinterpret_cast<sockaddr*>(&bound), &length);
  port = ntohs(bound.sin6_port);
  return socket;
}

/// Where rank 0 serves the store, it outlives the other ranks, which may still be reading.
void leave_job() {
  try {
    auto& job = *current_job;
    const auto deadline = Clock::now() + 2s;
    job.store->add(kLeftKey, 1);
    while (job.rank == 0 && job.store->add(kLeftKey, 0) < job.size && Clock::now() < deadline) {
      std::this_thread::sleep_for(5ms);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the store has gone first
  }
}

}  // namespace

StoreServer::StoreServer(const std::string& address, int port) : port(port) {
  const int socket = listen_on(address, this->port);
  store = with_prefix(c10::make_intrusive<c10d::TCPStore>(
      address, c10d::TCPStoreOptions{.port = static_cast<uint16_t>(this->port),
                                     .isServer = true,
                                     .waitWorkers = false,
                                     .masterListenFd = socket}));
}

StoreServer::~StoreServer() = default;

StorePtr connect_to_store(const std::string& address, int port, std::chrono::milliseconds timeout) {
  return with_prefix(c10::make_intrusive<c10d::TCPStore>(
      address, c10d::TCPStoreOptions{
                   .port = static_cast<uint16_t>(port), .waitWorkers = false, .timeout = timeout}));
}

bool publish_failure(c10d::Store& store, const std::string& cause) {
  if (store.add("failures", 1) > 1) {
    return false;
  }
  store.set(kFailureKey, cause);
  return true;
}

std::optional<std::string> published_failure(c10d::Store& store) {
  return store.check({kFailureKey}) ? std::optional(store.get_to_str(kFailureKey)) : std::nullopt;
}

std::string name_ranks(const Ranks& ranks) {
  return fmt::format("{} {}", ranks.size() == 1 ? "rank" : "ranks", fmt::join(ranks, ", "));
}

Job::Job(std::chrono::milliseconds timeout) {
  if (!is_launched()) {
    store = c10::make_intrusive<c10d::HashStore>();
    return;
  }
  rank = number_variable("RANK");
  size = number_variable("WORLD_SIZE");
  local_rank = number_variable("LOCAL_RANK", rank);
  local_size = number_variable("LOCAL_WORLD_SIZE", size);
  TESSERA_CHECK(rank < size, "World: RANK is {}, but WORLD_SIZE is only {}.", rank, size);
  const std::string address = variable("MASTER_ADDR");
  TESSERA_CHECK(!address.empty(), "World: RANK is set, but MASTER_ADDR is not.");
  const auto port = static_cast<int>(number_variable("MASTER_PORT"));
  const bool launcher_serves = variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  store = launcher_serves || rank != 0 ? connect_to_store(address, port, timeout)
                                       : StoreServer(address, port).store;
  current_job = this;
  if (!launcher_serves) {
    std::atexit(leave_job);
  }
}

Job& Job::get(std::chrono::milliseconds timeout) {
  // Never destroyed: tensors in static storage may outlive any other static.
  static Job* const job = current_job = new Job(timeout);
  return *job;
}

Job* Job::current() {
  return current_job;
}

bool Job::is_launched() {
  return !variable("RANK").empty();
}

std::vector<std::string> Job::exchange(const std::string& key, const Ranks& ranks,
                                       const std::string& value, std::chrono::milliseconds timeout,
                                       std::string_view purpose) {
  const auto key_of = [&](int64_t member) { return fmt::format("{}/{}", key, member); };
  std::vector<std::string> keys;
  std::ranges::transform(ranks, std::back_inserter(keys), key_of);
  store->set(key_of(rank), value);
  // Polling, since a blocked wait would neither see a failure nor know who is missing.
  const auto deadline = Clock::now() + timeout;
  for (auto pause = 100us; !store->check(keys); pause = std::min(pause * 2, 20000us)) {
    check_alive();
    if (Clock::now() > deadline) {
      Ranks missing = ranks;
      std::erase_if(missing, [&](int64_t member) { return store->check({key_of(member)}); });
      TESSERA_CHECK(missing.empty(), "timed out after {} s waiting for {} to {}.",
                    std::chrono::duration<double>(timeout).count(), name_ranks(missing), purpose);
    }
    std::this_thread::sleep_for(pause);
  }
  std::vector<std::string> values;
  for (const auto& bytes : store->multiGet(keys)) {
    values.emplace_back(bytes.begin(), bytes.end());
  }
  return values;
}

void Job::check_alive(std::chrono::milliseconds grace) const {
  const auto deadline = Clock::now() + grace;
  while (true) {
    if (const auto cause = published_failure(*store)) {
      fail("stopped by a failure on {}", *cause);
    }
    if (Clock::now() >= deadline) {
      return;
    }
    std::this_thread::sleep_for(10ms);
  }
}

}  // namespace tessera::detail
