#include <tessera/runtime/comm/grid.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>

namespace tessera::detail {

Grid::Grid(World world, std::vector<std::string> names, Sizes sizes, Ranks ranks,
           AxisMask expert_axes)
    : world(std::move(world)),
      names(std::move(names)),
      sizes(std::move(sizes)),
      ranks(std::move(ranks)),
      expert_axes(expert_axes),
      id(mix(mix_all(WorldState::of(this->world).id, this->ranks), expert_axes)) {
  for (size_t axis = 0; axis < ndim(); ++axis) {
    id = mix(mix_bytes(id, this->names[axis]), this->sizes[axis]);
  }
  own_ = coordinates_of(this->world.rank());
}

const Sizes& Grid::coordinates() const {
  if (!own_) {
    fail(
        "rank {} is not in the mesh of {}, so it holds no part of its tensors. Guard this code "
        "with mesh.contains_this_rank().",
        world.rank(), name_ranks(ranks));
  }
  return *own_;
}

std::optional<Sizes> Grid::coordinates_of(int64_t rank) const {
  int64_t index = std::ranges::find(ranks, rank) - ranks.begin();
  if (index == std::ssize(ranks)) {
    return std::nullopt;
  }
  Sizes coordinates(ndim());
  for (size_t axis = ndim(); axis-- > 0; index /= sizes[axis]) {
    coordinates[axis] = index % sizes[axis];
  }
  return coordinates;
}

int64_t Grid::rank_at(const Sizes& coordinates) const {
  int64_t index = 0;
  for (size_t axis = 0; axis < ndim(); ++axis) {
    index = index * sizes[axis] + coordinates[axis];
  }
  return ranks[index];
}

bool Grid::is_inner_factor(size_t axis) const {
  return axis > 0 && has_axis(expert_axes, axis) && names[axis].starts_with(names[axis - 1]);
}

const Grid::Line& Grid::line(AxisMask axes) const {
  const std::scoped_lock lock(mutex_);
  if (const auto found = lines_.find(axes); found != lines_.end()) {
    return found->second;
  }
  Ranks members;
  for (const auto& peer : peers_along(axes, sizes, coordinates())) {
    members.push_back(rank_at(peer));
  }
  std::string name;
  for (size_t axis = 0; axis < ndim(); ++axis) {
    if (has_axis(axes, axis) && sizes[axis] > 1 &&
        !(is_inner_factor(axis) && has_axis(axes, axis - 1))) {
      name += (name.empty() ? "" : "+") + names[axis];
    }
  }
  return lines_[axes] = {&group_of(world, members), name};
}

}  // namespace tessera::detail
