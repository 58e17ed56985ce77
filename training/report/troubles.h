#pragma once

#include <set>

#include <tessera/runtime/job/stop_signals.h>
#include <tessera/training/train_options.h>

namespace tessera::detail {

/// Collects what goes wrong in a run, so that nothing is thrown before the work has been saved.
/// Each rank notes what it sees, and the ranks learn of each other's at the end of each step.
class Troubles {
 public:
  Troubles(const World& world, const TrainOptions& options);

  /// Notes a failure after which no further step can run.
  void stop(const std::string& cause);
  /// Runs `action`, which must not communicate. Its failure stops the run. Says if it succeeded.
  bool attempt(const std::function<void()>& action);
  /// Notes that an output has failed. That stops the run, unless it has an export to make: then the
  /// user is warned at once, and it goes on. Only the first failure of each `output` is kept.
  void output_failed(const std::string& output, const std::string& cause);
  /// Runs `write` on every rank, and takes its failure as that of an output. Says if it succeeded.
  bool write_together(const std::string& output, const std::function<void()>& write);
  /// Nobody reads standard output any more.
  void pipe_closed();

  /// Whether this rank has had a signal, or has a cause to stop.
  bool asks_to_stop() const { return must_stop_ || StopSignals::last() != 0; }
  /// The causes of all ranks, each once, a line each. Every rank must call it. A signal counts only
  /// if the run `was_cut_short`.
  std::string gather(bool was_cut_short) const;
  /// Marks the end of training. Failures from now on give no warning, and are reported by `gather`.
  void wind_up() { is_winding_up_ = true; }

 private:
  const World& world_;
  const TrainOptions& options_;
  StopSignals signals_;
  std::vector<std::string> causes_;
  std::set<std::string> failed_outputs_;
  bool must_stop_ = false;
  bool is_winding_up_ = false;
};

}  // namespace tessera::detail
