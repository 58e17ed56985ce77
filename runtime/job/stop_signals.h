#pragma once

#include <csignal>
#include <map>

namespace tessera::detail {

/// While it lives, a signal that asks the process to end is only noted, so that work can be saved:
/// SIGINT, SIGTERM, and SIGHUP, SIGUSR1, SIGUSR2 and SIGXCPU unless they are ignored or handled
/// already, as under `nohup`. A write to a closed pipe, or past the limit on file sizes, fails in
/// place of killing the process. A Ctrl-C that is repeated after a second ends it at once.
class StopSignals {
 public:
  /// `speaks` is set in the one process of a job that answers Ctrl-C on standard error.
  explicit StopSignals(bool speaks);
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  /// The last signal that came, or 0.
  static int last();
  /// The same, but each signal is returned once.
  static int take();

 private:
  std::map<int, struct sigaction> previous_;
};

}  // namespace tessera::detail
