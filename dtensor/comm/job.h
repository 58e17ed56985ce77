#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include <c10/util/intrusive_ptr.h>

namespace c10d {
class Store;
}

namespace tessera::detail {

using StorePtr = c10::intrusive_ptr<c10d::Store>;
using Ranks = std::vector<int64_t>;

/// Set for the ranks that our own launcher starts.
inline constexpr const char* kLauncherVariable = "TESSERA_LAUNCHER";

/// A store that this process serves.
struct StoreServer {
  /// Listens on `address` alone. Port 0 picks a free one.
  StoreServer(const std::string& address, int port);
  ~StoreServer();

  StorePtr store;
  int port;
};

StorePtr connect_to_store(const std::string& address, int port, std::chrono::milliseconds timeout);

/// Records why the job failed. Only the first cause is kept, and only its caller gets true.
bool publish_failure(c10d::Store& store, const std::string& cause);
std::optional<std::string> published_failure(c10d::Store& store);

/// "rank 2", or "ranks 1, 3".
std::string name_ranks(const Ranks& ranks);

/// This process's place among the ranks, from the launcher's variables, and its link to the others.
class Job {
 public:
  /// Connects on the first call.
  static Job& get(std::chrono::milliseconds timeout = std::chrono::minutes(5));
  /// The job, if `get` has succeeded.
  static Job* current();
  /// Whether a launcher started this process as a rank.
  static bool is_launched();

  /// Every one of `ranks` gives a value under a key used only once, and gets all of them.
  std::vector<std::string> exchange(const std::string& key, const Ranks& ranks,
                                    const std::string& value, std::chrono::milliseconds timeout,
                                    std::string_view purpose = "join a group");
  /// Throws if any rank has failed, waiting up to `grace` for the news.
  void check_alive(std::chrono::milliseconds grace = {}) const;

  int64_t rank = 0;
  int64_t size = 1;
  int64_t local_rank = 0;
  int64_t local_size = 1;
  StorePtr store;

 private:
  explicit Job(std::chrono::milliseconds timeout);
};

}  // namespace tessera::detail
