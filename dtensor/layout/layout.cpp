#include <algorithm>

#include <tessera/dtensor/layout/layout.h>
#include <tessera/runtime/support/hash.h>

namespace tessera::detail {
namespace {

/// A tensor that one rank holds whole can count as sharded along any dim. This picks the dim of the
/// new shape `to` that is most like the old one, which had `size` indices after `outer` others.
size_t nearest_dim(int64_t outer, int64_t size, const Sizes& to) {
  std::optional<size_t> same_start;
  for (size_t dim = 0; dim < to.size(); ++dim) {
    if (product(to, 0, dim) == outer) {
      if (to[dim] == size) {
        return dim;
      }
      same_start = same_start.value_or(dim);
    }
  }
  return size > 1 ? same_start.value_or(0) : 0;
}

}  // namespace

Placement AxisState::placement() const {
  if (is_cut()) {
    return Shard(dim);
  }
  return is_partial() ? Placement(Partial(op)) : Placement(Replicate());
}

Region Layout::region(const Sizes& coordinates) const {
  Region held = whole_region(sizes);
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (const auto& state = axes[axis]; state.is_cut()) {
      held[state.dim] = intersect(held[state.dim], state.owners.held_by(coordinates[axis]));
    }
  }
  return held;
}

std::vector<Owners> Layout::cuts_of(int64_t dim) const {
  std::vector<Owners> cuts;
  for (const auto& state : axes) {
    if (state.cuts(dim)) {
      cuts.push_back(state.owners);
    }
  }
  return cuts;
}

AxisMask Layout::axes_where(bool (AxisState::*test)() const) const {
  AxisMask mask = 0;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    mask |= (axes[axis].*test)() ? axis_bit(axis) : 0;
  }
  return mask;
}

bool Layout::is_replicated() const {
  return std::ranges::all_of(axes, &AxisState::is_replicated);
}

Layout Layout::replicated_on(AxisMask mask) const {
  Layout result{sizes, AxisStates(axes.size())};
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (!has_axis(mask, axis)) {
      result.axes[axis] = axes[axis];
    }
  }
  return result;
}

Layout Layout::partial_on(AxisMask mask) const {
  Layout result = *this;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    result.axes[axis] = has_axis(mask, axis) ? AxisState::partial() : axes[axis];
  }
  return result;
}

size_t Layout::count_runs() const {
  size_t runs = 0;
  for (const auto& state : axes) {
    runs += state.owners.pattern().size();
  }
  return runs;
}

uint64_t Layout::hash() const {
  uint64_t hash = mix_all(0, sizes);
  for (const auto& state : axes) {
    hash = mix(hash, static_cast<uint64_t>(state.kind) << 8 | static_cast<uint64_t>(state.op));
    if (state.is_cut()) {
      hash = mix(mix(hash, state.dim), state.owners.hash());
    }
  }
  return hash;
}

std::optional<AxisState> reshape_cut(const AxisState& cut, const Sizes& from, const Sizes& to) {
  if (from == to) {
    return cut;
  }
  if (to.empty() || product(from) == 0) {
    return std::nullopt;
  }
  const int64_t outer = product(from, 0, cut.dim);
  if (const auto owner = cut.owners.sole_owner()) {
    const size_t dim = nearest_dim(outer, from[cut.dim], to);
    return AxisState::cut(static_cast<int64_t>(dim), Owners({{to[dim], *owner}}));
  }
  const Owners flat = cut.owners.merged(outer, product(from, cut.dim + 1));
  for (size_t dim = 0; dim < to.size(); ++dim) {
    if (auto owners = flat.factor(to[dim], product(to, dim + 1))) {
      return AxisState::cut(static_cast<int64_t>(dim), std::move(*owners));
    }
  }
  return std::nullopt;
}

}  // namespace tessera::detail
