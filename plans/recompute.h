#pragma once

#include <tessera/plans/parallelize.h>

namespace tessera {

/// Keeps only a module's arguments for backward, which runs its forward again, with the same random
/// values and autocast. The module should not change its buffers in forward, as batch norm does.
class Recompute final : public ParallelStyle {
 public:
  std::string describe() const override { return "Recompute()"; }
  void apply(ModulePlan& plan) const override;
};

}  // namespace tessera
