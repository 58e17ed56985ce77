#pragma once

#include <set>

#include <tessera/plans/infer/trace.h>

// Follows a sharding through a trace, by the rules that the real run will use.
namespace tessera::detail {

/// By parameter or buffer.
using Shardings = std::map<ValueId, Shard>;

/// Weights that can be sharded together, with no communication between the column layers that make
/// a sharded activation and the row layers that sum over it. Statistics of a norm are let through.
struct Flow {
  enum class Verdict : uint8_t {
    Flows,
    Blocked,
    /// It runs into a row layer of another flow, so no other unit would do better.
    Taken,
  };

  Verdict verdict = Verdict::Flows;
  Shardings shardings;
  std::set<OpId> rows;
  bool has_column = false;
  /// Whether an operand stays whole since it has fewer parts, as keys do that heads share.
  bool has_shared_operand = false;
  /// Whether such an operand's gradient must be gathered.
  bool gathers_gradient = false;
  /// Whether an operand stays whole since it is broadcast, as one key for all heads is.
  bool has_broadcast = false;
};

/// The flow that ends in the product `row`, whose input is sharded in multiples of `unit`.
/// It must agree with `taken`.
Flow flow_into(const ModuleTrace& trace, OpId row, int64_t unit, const Shardings& taken);
/// The flow that starts in the product `column`.
Flow flow_from(const ModuleTrace& trace, OpId column, const Shardings& taken);

/// With `starts` sharded along the given dims over `degree` ranks, the products whose inputs are
/// sharded. Nothing if another op would have to communicate, if a result of the model would be
/// sharded, or if no residual connection joins two of the values.
std::optional<std::set<OpId>> follow_sequence(const ModuleTrace& trace,
                                              const std::map<ValueId, int64_t>& starts,
                                              int64_t degree);

}  // namespace tessera::detail
