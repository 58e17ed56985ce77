#pragma once

#include <tessera/models/config.h>

namespace tessera::detail {

/// Estimates of a model's cost. Sizes count elements, not bytes. Flops and activations are for one
/// sequence, forward and backward.
struct Costs {
  Costs(const models::ModelConfig& config, int64_t length);

  double flops() const { return static_cast<double>(depth) * block_flops + head_flops; }

  int64_t depth;
  int64_t heads = 1;
  double block_weights = 0;
  /// The part of those that is in routed experts.
  double routed_weights = 0;
  double table_weights;
  double block_flops;
  double head_flops;
  double boundary;
  double block_activations;
};

}  // namespace tessera::detail
