#pragma once

#include <optional>

#include <tessera/runtime/job/sockets.h>

namespace tessera::detail {

/// A local socket between our launcher and its ranks. They send it the job's failure, which it
/// prints once. It closes when the launcher ends, which also reaches ranks inside wrapper scripts.
class Lifeline {
 public:
  Lifeline();

  /// The descriptor that ranks must inherit, and the "NAME=value" that tells them so.
  int ranks_end() const { return ranks_end_.get(); }
  std::string variable() const;
  /// The next cause that a rank has sent, waiting up to `wait` for one.
  std::optional<std::string> receive(std::chrono::milliseconds wait) const;

  /// In a rank: the inherited descriptor, or -1 if our launcher did not start it.
  static int inherited();
  /// In a rank: hands a cause to our launcher, and says whether there is one.
  static bool send(const std::string& cause);

 private:
  Descriptor launcher_end_;
  Descriptor ranks_end_;
};

}  // namespace tessera::detail
