#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <c10/util/intrusive_ptr.h>

#include <tessera/runtime/job/host_share.h>

namespace c10d {
class Store;
}

namespace tessera::detail {

using StorePtr = c10::intrusive_ptr<c10d::Store>;
using Ranks = std::vector<int64_t>;

/// "rank 2", or "ranks 1, 3".
std::string name_ranks(const Ranks& ranks);

/// This process's place among the ranks, from the launcher's variables, and its link to the others.
///
/// Once the job has failed, every wait for another rank throws, and a process that is still there a
/// second later is ended.
class Job {
 public:
  /// The first call connects, and waits for all ranks.
  static Job& get(std::chrono::milliseconds timeout = std::chrono::minutes(5));
  /// The job, if it has connected.
  static Job* current();
  /// Whether a launcher started this process as a rank.
  static bool is_launched();
  /// Fails the job with this error, unless it has failed already. The first cause is printed once.
  /// Call it before joining a thread that may be waiting for another rank.
  static void report(const std::exception& error);

  /// Every one of `ranks` gives a value under a key used only once, and gets all of them.
  std::vector<std::string> exchange(const std::string& key, const Ranks& ranks,
                                    const std::string& value, std::chrono::milliseconds timeout,
                                    std::string_view purpose = "join a group");

  int64_t rank = 0;
  int64_t size = 1;
  int64_t local_rank = 0;
  int64_t local_size = 1;
  HostShare share;
  /// Equal for ranks on one host, under one launcher.
  std::string node;
  /// The address on which this rank listens.
  std::string address = "127.0.0.1";
  StorePtr store;

 private:
  struct Connections;

  explicit Job(std::chrono::milliseconds timeout);
  ~Job();
  void meet_all_ranks(std::chrono::milliseconds timeout);
  void fail_with(const std::string& cause);
  void leave(int status);

  std::unique_ptr<Connections> connections_;
};

}  // namespace tessera::detail
