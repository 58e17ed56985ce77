#pragma once

#include <tessera/pipeline/action_kinds.h>

namespace tessera::detail {

/// Runs a schedule on a clock, with each action taking its usual time, and so finds when each ends.
class ScheduleClock {
 public:
  /// Throws unless each action runs once, on its own mesh, and no mesh waits for ever.
  explicit ScheduleClock(const Schedule& schedule);

  double total() const;
  double end_of(const Schedule::Action& action) const;

 private:
  size_t place_of(const Schedule::Action& action) const;
  void check_kinds() const;
  void check_complete() const;
  /// The time at which the action's inputs are ready, or nothing if they have not been made yet.
  std::optional<double> input_time(const Schedule::Action& action) const;
  bool advance(size_t mesh);

  const Schedule& schedule_;
  std::vector<double> clocks_;
  std::vector<size_t> next_;
  std::vector<std::optional<double>> ends_;
};

}  // namespace tessera::detail
