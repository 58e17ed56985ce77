#pragma once

#include <map>

#include <tessera/runtime/job/lifeline.h>
#include <tessera/runtime/launch/launcher.h>

namespace tessera::detail {

/// The processes of one node's ranks. Whatever is left of them at the end is killed.
class LocalRanks {
 public:
  ~LocalRanks();

  /// `variables`, each "NAME=value", are added to this process's own.
  void start(int rank, const std::vector<std::string>& command, std::vector<std::string> variables);
  void signal_all(int number) const;
  /// Takes in the ranks' reports and exits, waiting a moment for one.
  void poll();
  bool any_running() const { return !running_.empty(); }
  /// The first cause that a rank reported, or else the first bad exit.
  std::optional<LaunchFailure> failure() const;

 private:
  struct BadExit {
    int rank;
    int status;
    std::string description;
  };

  Lifeline lifeline_;
  std::map<int, pid_t> running_;
  std::vector<BadExit> bad_exits_;
  std::optional<std::string> reported_;
};

}  // namespace tessera::detail
