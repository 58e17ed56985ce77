#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <variant>
#include <vector>

#include <tessera/runtime/support/collective.h>

namespace tessera {

/// Where the boundaries between a dim's shards may fall.
struct ShardOptions {
  /// The dim is this many blocks, each sharded separately: 3 for fused QKV.
  int64_t blocks = 1;
  /// Shard boundaries fall on multiples of this: the size of a head keeps heads whole.
  int64_t unit = 1;
  /// Pieces differ by one unit at most, where `torch::chunk` may leave the last ranks empty.
  bool balanced = false;
  /// The first block, and its unit, are this many times as long as the others: for fused QKV, the
  /// count of query heads that share a KV head.
  int64_t first_block = 1;
  /// The dim is split into 2n balanced pieces, and rank r of n holds pieces r and 2n - 1 - r. That
  /// gives all ranks the same work in causal attention.
  bool zigzag = false;

  bool operator==(const ShardOptions&) const = default;
};

/// The ranks of an axis hold consecutive pieces of one dim, sized as by `torch::chunk`.
/// Pieces may be uneven or empty. A negative dim counts from the end.
struct Shard {
  explicit Shard(int64_t dim, ShardOptions options = {}) : dim(dim), options(options) {}
  bool operator==(const Shard&) const = default;

  int64_t dim;
  ShardOptions options;
};

/// Every rank of an axis holds the same values.
struct Replicate {
  bool operator==(const Replicate&) const = default;
};

/// The value is the reduction of what the ranks of an axis hold.
struct Partial {
  explicit Partial(ReduceOp op = ReduceOp::Sum) : op(op) {}
  bool operator==(const Partial&) const = default;

  ReduceOp op;
};

using Placement = std::variant<Replicate, Shard, Partial>;

/// One placement for each axis of a mesh. Where several axes shard one dim, each divides what the
/// earlier ones left on the rank.
using Placements = std::vector<Placement>;

std::string to_string(const Placement& placement);
std::string to_string(const Placements& placements);
std::ostream& operator<<(std::ostream& stream, const Placement& placement);
std::ostream& operator<<(std::ostream& stream, const Placements& placements);

}  // namespace tessera
