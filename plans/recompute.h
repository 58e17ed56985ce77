#pragma once

#include <tessera/plans/parallelize.h>

namespace tessera {

/// Keeps only a module's arguments for backward, which runs its forward again, with the same random
/// values, autocast, training mode and running statistics. Other buffers should not change.
class Recompute final : public ParallelStyle {
 public:
  std::string describe() const override { return "Recompute()"; }
  void apply(ModulePlan& plan) const override;
};

}  // namespace tessera
