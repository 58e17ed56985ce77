#include <tessera/runtime/support/axes.h>

namespace tessera::detail {

std::vector<Sizes> peers_along(AxisMask axes, const Sizes& grid, const Sizes& coordinates) {
  std::vector<Sizes> peers{coordinates};
  for (size_t axis = 0; axis < grid.size(); ++axis) {
    if (!has_axis(axes, axis)) {
      continue;
    }
    std::vector<Sizes> wider;
    for (auto& peer : peers) {
      for (peer[axis] = 0; peer[axis] < grid[axis]; ++peer[axis]) {
        wider.push_back(peer);
      }
    }
    peers = std::move(wider);
  }
  return peers;
}

}  // namespace tessera::detail
