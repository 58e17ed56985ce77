#pragma once

#include <filesystem>

#include <tessera/training/run/stages.h>

namespace tessera::detail {

struct Cluster {
  struct Device {
    /// Sustained, in GFLOP/s.
    double speed;
    double memory_gb;
  };

  /// One for each rank.
  std::vector<Device> devices;
  double link_gb_per_s = 10;
};

/// From {"devices": [{"speed": 80, "memory_gb": 16}, ...], "link_gb_per_s": 10}.
Cluster read_cluster(const std::filesystem::path& path);

struct Proposal {
  /// The flags of `tessera train` that ask for it.
  std::string flags() const;

  StageOptions stages;
  /// The predicted time of a step, which is infinite if some device's memory overflows.
  double seconds;
};

struct Proposals {
  Proposal best;
  /// The same stages with blocks and sequences dealt evenly.
  Proposal even;
};

/// Searches pipelines, degrees, blocks and batches for training with Adam in fp32.
Proposals propose(const models::ModelConfig& config, const Cluster& cluster, int64_t batch,
                  int64_t length);

}  // namespace tessera::detail
