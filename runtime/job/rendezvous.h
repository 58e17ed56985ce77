#pragma once

#include <tessera/runtime/job/watch.h>

namespace tessera::detail {

/// Tessera's version and LibTorch's.
std::string library_versions();

/// Throws unless this process of a job of `ranks` may open that many more sockets, since c10d's
/// store would abort or wait for ever. A soft limit that is nearly reached is raised.
void reserve_open_files(int64_t sockets, int64_t ranks);

/// c10d's store, served by this process.
struct StoreServer {
  /// Listens on that address alone. Port 0 picks a free one.
  explicit StoreServer(const Endpoint& endpoint);
  ~StoreServer();

  StorePtr store;
  int port;
};

struct RendezvousOptions {
  Identity identity;
  /// Where the store is.
  Endpoint master;
  /// Keeps these members' keys apart from others' in the store.
  std::string prefix;
  /// Whether all members are known to be on this host, so that loopback will do.
  bool is_local = false;
  /// Whether a launcher serves the store. Otherwise it ends with member 0, and the next program's
  /// member 0 serves another.
  bool has_lasting_store = true;
  /// Passed to the Hub, which calls it with the job's first failure. Only member 0 uses it.
  std::function<void(const std::string&)> announce = [](const std::string&) {};
};

/// A member's connections.
struct Contact {
  Contact();
  ~Contact();

  /// The store, under a prefix that keeps this job's keys apart from those of earlier hubs.
  StorePtr store;
  /// Closes when the process that serves the store ends.
  Descriptor store_socket;
  /// The address of this host on which the member listens.
  std::string address;
  std::unique_ptr<Hub> hub;
  Descriptor hub_socket;
  std::string token;
};

/// Finds the store, and through it the hub, which member 0 starts. It works on a thread that nobody
/// waits for, since a call to a frozen store never returns. The store may still name the hub of an
/// earlier program or attempt.
class Rendezvous {
 public:
  explicit Rendezvous(const RendezvousOptions& options);

  /// Null if it takes longer than `wait`. Throws, naming member 0, once the timeout has passed.
  std::unique_ptr<Contact> poll(std::chrono::milliseconds wait);

 private:
  struct Progress;
  std::shared_ptr<Progress> progress_;
  std::future<std::unique_ptr<Contact>> contact_;
  RunningClock clock_;
};

}  // namespace tessera::detail
