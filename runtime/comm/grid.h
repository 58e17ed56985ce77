#pragma once

#include <map>

#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/axes.h>

namespace tessera::detail {

/// A mesh as it was made, before any slicing or flattening. Layouts are stated on its axes.
class Grid {
 public:
  /// This rank's group along some axes, and their names joined by "+".
  struct Line {
    Group* group;
    std::string name;
  };

  Grid(World world, std::vector<std::string> names, Sizes sizes, Ranks ranks,
       AxisMask expert_axes = 0);

  size_t ndim() const { return sizes.size(); }
  AxisMask all_axes() const { return axis_bit(ndim()) - 1; }
  /// This rank's coordinates. Throws if it is not in the grid.
  const Sizes& coordinates() const;
  std::optional<Sizes> coordinates_of(int64_t rank) const;
  int64_t rank_at(const Sizes& coordinates) const;
  bool has_this_rank() const { return own_.has_value(); }
  /// Whether this axis is the experts' factor of the one before it, so that users know the two as
  /// one.
  bool is_inner_factor(size_t axis) const;
  const Line& line(AxisMask axes) const;

  World world;
  std::vector<std::string> names;
  Sizes sizes;
  Ranks ranks;
  /// The axes that `ParallelDims::ep` has chosen.
  AxisMask expert_axes;
  /// Equal for equal grids, in every process.
  uint64_t id;

 private:
  std::optional<Sizes> own_;
  mutable std::mutex mutex_;
  mutable std::map<AxisMask, Line> lines_;
};

}  // namespace tessera::detail
