#pragma once

#include <filesystem>

#include <tessera/training/run/stages.h>

namespace tessera::detail {

struct Cluster {
  struct Device {
    /// Sustained, in GFLOP/s.
    double speed;
    double memory_gb;
    bool operator==(const Device&) const = default;
  };

  double seconds_to_send(double bytes) const { return bytes / (1e9 * link_gb_per_s); }

  /// One for each rank.
  std::vector<Device> devices;
  double link_gb_per_s = 10;
};

/// From {"devices": [{"speed": 80, "memory_gb": 16}, ...], "link_gb_per_s": 10}.
Cluster read_cluster(const std::filesystem::path& path);

struct Proposal {
  /// The flags of `tessera train` that ask for it.
  std::string flags() const;
  TrainOptions applied_to(TrainOptions job) const;

  ParallelDims dims;
  StageOptions stages;
  int64_t micro_batches = 1;
  bool recomputes = false;
  /// The predicted time of a step, which is infinite if some device's memory overflows.
  double seconds = 0;
  /// The estimated share of its memory that the fullest device needs.
  double fullness = 0;
  /// The highest peak of a rank by `explain`, once that has confirmed the proposal.
  int64_t peak_bytes = 0;
};

struct Proposals {
  /// The fastest few that fit, of different meshes, and the fastest first.
  std::vector<Proposal> best;
  /// If the first has unequal stages: the same with blocks and sequences dealt evenly.
  std::optional<Proposal> even;
};

/// Searches the layouts of all the devices for the job's model, batch, dtype and optimizer.
Proposals propose(const TrainOptions& job, const Cluster& cluster);

}  // namespace tessera::detail
