#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace tessera::detail {

struct LaunchOptions {
  /// On this host.
  int ranks = 1;
  int nodes = 1;
  int node_rank = 0;
  /// Where node 0 serves the store. Port 0 picks a free one, which only one node can use.
  std::string master_addr = "127.0.0.1";
  int master_port = 0;
  /// How often all ranks are started again after a failure.
  int max_restarts = 0;
  /// How long this launcher waits for those of the other nodes.
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
  /// More variables for every rank, as "NAME=value".
  std::vector<std::string> environment;
};

struct LaunchFailure {
  int status;
  /// For example "rank 2 on alpha: killed by signal 9 (Killed)."
  std::string cause;
};

/// Runs `command` once for each rank, with torchrun's variables, and waits for all of them.
/// When one fails, on any node, it ends the others. The ranks also end if this process does.
std::optional<LaunchFailure> launch(const std::vector<std::string>& command,
                                    const LaunchOptions& options);

}  // namespace tessera::detail
