#pragma once

#include <csignal>
#include <list>

#include "support/common.h"

namespace tessera::testing {

using Words = std::vector<std::string>;

inline const std::string kTessera = TESSERA_BIN_DIR "/tessera";
inline const std::string kFaultyRank = TESSERA_BIN_DIR "/faulty_rank";

/// Shell commands that run in one temporary folder and share one log. They end with this object.
class Processes {
 public:
  ~Processes();

  /// The shell replaces itself with the command, which may start with "NAME=value" words.
  pid_t start(const std::string& command);
  /// Starts ranks with the variables that a user would set by hand. Returns their process ids.
  std::vector<pid_t> start_by_hand(int size, const std::string& command, int absent = -1);
  /// The exit status, or 128 plus the signal.
  int wait(pid_t process);
  /// Runs a command, which must succeed.
  void run(const std::string& command);

  /// Fails if the condition does not come to hold.
  void wait_until(const std::function<bool()>& condition) const;
  /// The process ids of faulty_rank's ranks, once all are in their loop.
  std::vector<pid_t> ready_ranks(int size) const;

  /// All that was printed so far.
  std::string log() const;
  /// The log has exactly `times` errors, and has each of `parts` and none of `absent`.
  void assert_error(const Words& parts, const Words& absent = {}, int times = 1) const;

  TemporaryFolder folder;

 private:
  std::list<pid_t> running_;
};

int free_port();
/// False for a process that has ended, even if nobody has collected it.
bool is_running(pid_t process);
int64_t count_in(std::string_view text, std::string_view part);
/// "rank 2 on <this host>".
std::string rank_here(int64_t rank);

}  // namespace tessera::testing
