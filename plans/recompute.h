#pragma once

#include <tessera/plans/parallelize.h>

namespace tessera {

/// Keeps only a module's arguments for backward, which runs its forward again, with the same random
/// values, autocast, training mode and buffers. A second pass that gives other values is an error.
class Recompute final : public ParallelStyle {
 public:
  std::string describe() const override { return "Recompute()"; }
  void apply(ModulePlan& plan) const override;
};

}  // namespace tessera
