#pragma once

#include <tessera/dtensor/rules/signature.h>

namespace tessera::detail {

struct Solution {
  /// Where each operand must be for the op to run on the shards.
  std::vector<Layout> inputs;
  /// The states of the signature's outputs.
  std::vector<AxisStates> outputs;
};

/// Picks layouts axis by axis, from global metadata alone. It communicates as little as it can,
/// keeps a mutated operand where it is, and moves activations in preference to sharded weights.
Solution solve(const Signature& signature, std::span<const Layout> layouts,
               const std::vector<bool>& is_weight);

}  // namespace tessera::detail
