#pragma once

#include <tessera/plans/infer/trace.h>
#include <tessera/plans/infer_plan.h>

namespace tessera::detail {

/// What an inferred plan does, before it is put into styles.
struct PlanChoice {
  struct Weight {
    Placement placement;
    /// Where its row layers and its column layers leave their results, if not in the usual place.
    std::optional<Placement> summed;
    std::optional<Placement> sharded;
    /// Whether it is a row layer's with no column layer before it.
    bool is_lone_row = false;
  };
  /// A call whose first argument is a Partial sum of lookups, which it reduces to `placement`.
  struct Entrance {
    const TracedCall* call;
    Placement placement;
  };

  /// By parameter or buffer. The others stay whole.
  std::map<ValueId, Weight> weights;
  std::vector<Entrance> entrances;
  bool shards_sequence = false;
};

PlanChoice choose_plan(const ModuleTrace& trace, int64_t degree, bool sequence_parallel);
PlanCost cost_of_choice(const ModuleTrace& trace, const PlanChoice& choice, int64_t degree);

}  // namespace tessera::detail
