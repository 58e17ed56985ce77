#pragma once

#include <optional>
#include <span>

#include <tessera/dtensor/placement.h>
#include <tessera/runtime/support/region.h>

namespace tessera::detail {

/// For each index of one dim, which coordinate of one mesh axis holds it.
///
/// The form is canonical (the shortest pattern of runs that, repeated, covers the dim), so equal
/// assignments compare equal. Merging, splitting, slicing and concatenating dims all map such
/// assignments to others, which is why those ops need no communication.
class Owners {
 public:
  struct Run {
    int64_t length;
    int64_t owner;
    bool operator==(const Run&) const = default;
  };
  using Runs = std::vector<Run>;

  Owners() = default;
  explicit Owners(const Runs& pattern, int64_t repeats = 1);

  /// Shards a dim into `parts` as `torch::chunk` does. If `earlier` axes shard the same dim, each
  /// of the shards that they leave is divided separately.
  static Owners chunked(int64_t size, int64_t parts, ShardOptions options = {},
                        std::span<const Owners> earlier = {});
  static Owners concatenated(std::span<const Owners> pieces);

  int64_t size() const { return period_ * repeats_; }
  const Runs& pattern() const { return pattern_; }
  int64_t repeats() const { return repeats_; }
  /// The owner of the whole dim, if there is just one.
  std::optional<int64_t> sole_owner() const;
  int64_t owner_of(int64_t index) const;
  Intervals held_by(int64_t owner) const;

  /// The assignment of a merged dim [outer] x [this] x [inner].
  Owners merged(int64_t outer, int64_t inner) const;
  /// Undoes `merged`: the assignment of the factor of `size` indices that has `inner` elements in
  /// each, or nothing if the owner depends on another factor too.
  std::optional<Owners> factor(int64_t size, int64_t inner) const;
  Owners sliced(int64_t begin, int64_t end) const;
  Owners reversed() const;
  /// The assignment on one of the axes that make up a flattened axis: each owner becomes owner /
  /// stride % base.
  Owners digit(int64_t stride, int64_t base) const;

  uint64_t hash() const;
  /// For example "3x(4@0 4@1)": three times, four indices on coordinate 0 and four on 1.
  std::string to_string() const;
  bool operator==(const Owners&) const = default;

 private:
  Runs unrolled() const;

  Runs pattern_;
  int64_t period_ = 0;
  int64_t repeats_ = 0;
};

}  // namespace tessera::detail
