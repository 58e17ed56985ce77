#include <algorithm>

#include <tessera/dtensor/layout/route.h>

namespace tessera::detail {
namespace {

using Kind = Hop::Kind;

/// The next hop that one axis needs, and its state afterwards.
struct Transition {
  Kind kind;
  ReduceOp op;
  AxisState after;
};

Transition next_transition(const AxisState& from, const AxisState& to) {
  if (from.is_partial()) {
    return to.is_cut() ? Transition{Kind::ReduceScatter, from.op, to}
                       : Transition{Kind::AllReduce, from.op, {}};
  }
  if (from.is_replicated()) {
    return {to.is_cut() ? Kind::Slice : Kind::Spread, to.op, to};
  }
  if (to.is_cut()) {
    return {from.has_same_holder(to) ? Kind::Slice : Kind::AllToAll, to.op, to};
  }
  if (to == AxisState::partial()) {
    return {Kind::Pad, to.op, to};
  }
  return {Kind::AllGather, ReduceOp::Sum, {}};
}

Hop make_hop(Hop hop, const Layout& before, const Layout& after, const Sizes& grid,
             const Sizes& coordinates) {
  const Region held = before.region(coordinates);
  const Region wanted = after.region(coordinates);
  hop.sizes = sizes_of(wanted);
  if (hop.kind == Kind::AllReduce || hop.kind == Kind::Spread) {
    return hop;
  }
  const AxisMask group = hop.communicates() ? hop.axes : 0;
  for (const auto& peer : peers_along(group, grid, coordinates)) {
    hop.sent.push_back(locate(intersect(held, after.region(peer)), held));
    hop.received.push_back(locate(intersect(wanted, before.region(peer)), wanted));
  }
  return hop;
}

}  // namespace

Route find_route(const Layout& from, const Layout& to, const Sizes& grid,
                 const Sizes& coordinates) {
  Route route;
  for (Layout current = from; current != to;) {
    std::vector<std::pair<size_t, Transition>> pending;
    for (size_t axis = 0; axis < grid.size(); ++axis) {
      if (current.axes[axis] != to.axes[axis]) {
        pending.emplace_back(axis, next_transition(current.axes[axis], to.axes[axis]));
      }
    }
    const auto order = [](const auto& entry) {
      return std::pair(entry.second.kind, entry.second.op);
    };
    const auto first = order(*std::ranges::min_element(pending, {}, order));
    Hop hop{.kind = first.first, .op = first.second};
    Layout next = current;
    for (const auto& entry : pending) {
      if (order(entry) == first) {
        hop.axes |= axis_bit(entry.first);
        next.axes[entry.first] = entry.second.after;
      }
    }
    route.push_back(make_hop(std::move(hop), current, next, grid, coordinates));
    current = std::move(next);
  }
  return route;
}

}  // namespace tessera::detail
