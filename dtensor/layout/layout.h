#pragma once

#include <tessera/dtensor/layout/owners.h>
#include <tessera/runtime/support/axes.h>

namespace tessera::detail {

/// What one mesh axis does to a tensor: it replicates it (the default), shards one dim of it (a
/// "cut"), or holds Partial values.
struct AxisState {
  enum class Kind : uint8_t { Replicated, Cut, Partial };

  static AxisState cut(int64_t dim, Owners owners) {
    return {.kind = Kind::Cut, .dim = dim, .owners = std::move(owners)};
  }
  static AxisState partial(ReduceOp op = ReduceOp::Sum) {
    return {.kind = Kind::Partial, .op = op};
  }

  bool is_replicated() const { return kind == Kind::Replicated; }
  bool is_cut() const { return kind == Kind::Cut; }
  bool cuts(int64_t which) const { return is_cut() && dim == which; }
  bool is_partial() const { return kind == Kind::Partial; }
  /// Whether this is a sum or an average, which linear maps pass through.
  bool is_additive() const { return is_partial() && (op == ReduceOp::Sum || op == ReduceOp::Avg); }
  /// Whether both states put the whole tensor on the same single rank, whatever dims they shard.
  bool has_same_holder(const AxisState& other) const {
    return is_cut() && other.is_cut() && owners.sole_owner() &&
           owners.sole_owner() == other.owners.sole_owner();
  }
  Placement placement() const;
  bool operator==(const AxisState&) const = default;

  Kind kind = Kind::Replicated;
  ReduceOp op = ReduceOp::Sum;
  int64_t dim = 0;
  Owners owners;
};

using AxisStates = std::vector<AxisState>;

/// How a tensor lies on a grid of ranks. A rank holds an element when it is the owner on every axis
/// that cuts the tensor, so axes are independent and have no order. Axes of one rank replicate.
struct Layout {
  Sizes sizes;
  AxisStates axes;

  /// What the rank at `coordinates` holds.
  Region region(const Sizes& coordinates) const;
  /// The owner maps of all the axes that shard `dim`.
  std::vector<Owners> cuts_of(int64_t dim) const;
  AxisMask axes_where(bool (AxisState::*test)() const) const;
  bool is_replicated() const;
  /// This layout with the given axes replicated.
  Layout replicated_on(AxisMask mask) const;
  /// This layout with a Partial sum on the given axes.
  Layout partial_on(AxisMask mask) const;
  /// This layout as it is after its partial values are reduced.
  Layout reduced() const { return replicated_on(axes_where(&AxisState::is_partial)); }

  /// The number of runs in the owner maps, by which caches estimate a layout's memory. It is small
  /// unless the sharding is irregular.
  size_t count_runs() const;
  uint64_t hash() const;
  bool operator==(const Layout&) const = default;
};

/// How a sharded tensor is sharded after a reshape, or nothing if no single new dim can express it.
std::optional<AxisState> reshape_cut(const AxisState& cut, const Sizes& from, const Sizes& to);

}  // namespace tessera::detail
