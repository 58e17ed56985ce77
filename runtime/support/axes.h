#pragma once

#include <tessera/runtime/support/region.h>

namespace tessera::detail {

/// A set of a grid's axes, one bit each.
using AxisMask = uint64_t;

constexpr AxisMask axis_bit(size_t axis) {
  return AxisMask{1} << axis;
}

constexpr bool has_axis(AxisMask mask, size_t axis) {
  return (mask & axis_bit(axis)) != 0;
}

/// The coordinates of the ranks that differ from `coordinates` only on `axes`, in grid order.
std::vector<Sizes> peers_along(AxisMask axes, const Sizes& grid, const Sizes& coordinates);

}  // namespace tessera::detail
