#pragma once

#include <tessera/training/explain/proposal.h>
#include <tessera/training/options/costs.h>

// The estimates by which `propose` ranks layouts, before `explain` confirms the best.
namespace tessera::detail {

inline constexpr double kGiga = 1e9;
/// Tensor parallelism needs the fast links within one host.
inline constexpr int64_t kMostTensorRanks = 8;

/// A model's costs under a job's dtype and optimizer.
struct Demands : Costs {
  Demands(const TrainOptions& job, const models::ModelConfig& config);

  double flops_of_block(bool recomputes) const { return block_flops * (recomputes ? 4.0 / 3 : 1); }
  /// What a sequence needs while so many passes through a block wait for backward.
  double activation_bytes(int64_t passes, bool recomputes) const;

  int64_t batch;
  int64_t length;
  models::RoutingConfig routing;
  /// Of an activation, and of a weight as it is gathered.
  double number_bytes;
  /// For each weight: its gradient, and that with itself and the optimizer's state.
  double gradient_bytes;
  double state_bytes;
  /// The update of a weight takes as long as this many operations.
  double update_flops;
};

/// Every mesh of all the devices, at the pace and within about the memory of the weakest.
std::vector<Proposal> search_meshes(const Demands& costs, const Cluster& cluster);
/// Pipelines of unequal stages and batches, for unlike devices.
std::vector<Proposal> search_unequal_pipelines(const Demands& costs, const Cluster& cluster);
/// One of the latter, with its blocks and sequences dealt evenly.
Proposal dealt_evenly(const Proposal& proposal, const Demands& costs, const Cluster& cluster);

}  // namespace tessera::detail
