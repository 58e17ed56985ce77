#pragma once

#include <tessera/dtensor/rules/solver.h>
#include <tessera/plans/infer/trace.h>

// What the rule of one traced op says, on a mesh of one axis.
namespace tessera::detail {

/// The sharded values. Others are whole.
using ValueStates = std::map<ValueId, AxisState>;

struct RuleStep {
  RuleStep(const ModuleTrace& trace, const TracedOp& op, const ValueStates& states);

  /// Whether the op runs on the shards where they are. Whole operands may have to be sliced.
  bool is_local() const;

  AxisStates given;
  /// Nothing if the op has no rule.
  std::optional<Signature> signature;
  /// Empty if the op has no rule, or one that is made of other ops.
  AxisStates needed;
  AxisStates results;
};

/// The options with which a dim, sharded over as many ranks as it has `parts`, has these owners.
std::optional<ShardOptions> options_for(const Owners& owners, int64_t parts);

}  // namespace tessera::detail
