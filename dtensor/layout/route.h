#pragma once

#include <tessera/dtensor/layout/layout.h>

namespace tessera::detail {

/// One step of a redistribution between two layouts on the same grid: one collective, or a local
/// change to the shard.
struct Hop {
  /// Listed in the order in which they run: what shrinks a shard comes before what grows it. Pad
  /// and Spread are local, and make a sharded or a replicated tensor Partial, respectively.
  enum class Kind : uint8_t { Slice, ReduceScatter, AllReduce, AllToAll, AllGather, Pad, Spread };

  Kind kind;
  /// All axes that change in the same way do so in one collective.
  AxisMask axes = 0;
  ReduceOp op = ReduceOp::Sum;
  /// The sizes of this rank's shard afterwards.
  Sizes sizes;
  /// For each rank of the group, what it gets, as positions in this rank's shard before the hop.
  std::vector<Region> sent;
  /// For each rank of the group, what it gives, as positions in this rank's shard after the hop.
  std::vector<Region> received;

  bool communicates() const { return kind >= Kind::ReduceScatter && kind <= Kind::AllGather; }
};

using Route = std::vector<Hop>;

/// The hops of the rank at `coordinates`. Their kinds and axes are the same on every rank.
Route find_route(const Layout& from, const Layout& to, const Sizes& grid, const Sizes& coordinates);

}  // namespace tessera::detail
