#pragma once

#include <span>

#include <tessera/dtensor/layout/route.h>
#include <tessera/dtensor/tensor/spec.h>
#include <tessera/runtime/support/pieces.h>

namespace tessera::detail {

/// How this rank takes part in one change of layout.
struct Move {
  std::shared_ptr<const Grid> grid;
  Route hops;
  int64_t numel;
  uint64_t tag;

  bool communicates() const { return std::ranges::any_of(hops, &Hop::communicates); }
};

using MovePtr = std::shared_ptr<const Move>;

/// The steps that take this rank's shard from one layout to another. Results are cached.
MovePtr find_move(const DeviceMesh& mesh, const Layout& from, const Layout& to);

/// Redistributes many shards at once. Those that need the same kind of collective on the same axes
/// share one call. A result that needed no communication may be a view of its shard.
class Transfer {
 public:
  struct Item {
    at::Tensor shard;
    MovePtr move;
    /// Identifies the tensor in the collective's fingerprint, so that ranks notice if they pass
    /// different tensors of the same shape.
    uint64_t identity = 0;
    /// Set if nothing will write to the result, so that the ranks of a host may share one copy.
    bool is_only_read = false;
    /// If defined, where a move of one collective puts its result. `shard` may be a part of it.
    at::Tensor result;
    size_t next_hop = 0;
  };

  /// Starts the first collective.
  explicit Transfer(std::vector<Item> items);
  /// Runs the rest, and returns the shards in the order of the items.
  std::vector<at::Tensor> finish();

 private:
  /// Runs local hops, then starts one collective, if any is left.
  void advance();
  void start(std::span<Item* const> batch);
  void start_gather_to_read(std::span<Item* const> batch);

  std::vector<Item> items_;
  Completion pending_;
  PieceWriter writer_;
};

at::Tensor move_shard(const at::Tensor& shard, const MovePtr& move);

/// The elements that one rank sends another in a move between grids, if any. Where the source is
/// replicated, only one replica sends: the receiver's own, if it is in the source grid.
std::optional<Region> piece_between(const Spec& from, const Spec& to, int64_t sender,
                                    int64_t receiver);

/// Moves a shard between meshes with different grids. Every rank of either must call it.
/// Neither layout may be Partial.
at::Tensor move_between_grids(const at::Tensor& shard, const Spec& from, const Spec& to);

}  // namespace tessera::detail
