#include <ostream>
#include <set>

#include <tessera/dtensor/device_mesh.h>
#include <tessera/dtensor/tensor/mesh_state.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/error.h>

namespace tessera {

using detail::MeshState;

namespace {

constexpr size_t kMostAxes = 63;

std::shared_ptr<const MeshState> make_root(const World& world, const std::vector<MeshAxis>& axes,
                                           std::vector<int64_t> ranks) {
  TESSERA_CHECK(!axes.empty() && axes.size() <= kMostAxes,
                "DeviceMesh: a mesh has 1 to {} axes, not {}.", kMostAxes, axes.size());
  std::set<std::string> names;
  std::vector<std::string> factors;
  std::vector<MeshState::Axis> named;
  std::vector<std::string> ordered_names;
  detail::Sizes sizes;
  double needed = 1;
  for (const auto& [name, size] : axes) {
    TESSERA_CHECK(!name.empty() && names.insert(name).second,
                  "DeviceMesh: each axis needs a name of its own, which \"{}\" is not.", name);
    TESSERA_CHECK(size > 0, "DeviceMesh: the size of \"{}\" must be positive, not {}.", name, size);
    factors.push_back(fmt::format("{} {}", name, size));
    named.push_back({name, {named.size()}});
    ordered_names.push_back(name);
    sizes.push_back(size);
    needed *= static_cast<double>(size);
  }
  TESSERA_CHECK(needed == static_cast<double>(ranks.size()),
                "DeviceMesh: {} needs {} ranks, but there are {}. Change the degrees, or start "
                "that many with `tessera run -n {}`.",
                fmt::join(factors, " x "), needed, ranks.size(), needed);
  std::set<int64_t> seen;
  for (const int64_t rank : ranks) {
    TESSERA_CHECK(rank >= 0 && rank < world.size(), "DeviceMesh: a world of {} has no rank {}.",
                  world.size(), rank);
    TESSERA_CHECK(seen.insert(rank).second, "DeviceMesh: rank {} is used twice.", rank);
  }
  return std::make_shared<MeshState>(
      std::make_shared<detail::Grid>(world, ordered_names, sizes, std::move(ranks)),
      std::move(named));
}

}  // namespace

DeviceMesh::DeviceMesh(const World& world, const std::vector<MeshAxis>& axes)
    : DeviceMesh(world, axes, detail::everyone_in(world).ranks()) {}

DeviceMesh::DeviceMesh(const World& world, const std::vector<MeshAxis>& axes,
                       std::vector<int64_t> ranks)
    : state_(make_root(world, axes, std::move(ranks))) {}

DeviceMesh DeviceMesh::operator[](std::string_view axis) const {
  return (*this)[std::initializer_list<std::string_view>{axis}];
}

DeviceMesh DeviceMesh::operator[](std::initializer_list<std::string_view> axes) const {
  TESSERA_CHECK(axes.size() > 0, "DeviceMesh: a slice needs at least one axis.");
  std::vector<MeshState::Axis> kept;
  for (const auto name : axes) {
    const auto found = std::ranges::find(state_->axes, name, &MeshState::Axis::name);
    TESSERA_CHECK(found != state_->axes.end(), "{} has no axis \"{}\".", to_string(), name);
    TESSERA_CHECK(std::ranges::count(axes, name) == 1, "DeviceMesh: \"{}\" is named twice.", name);
    kept.push_back(*found);
  }
  return MeshState::handle(state_->grid, std::move(kept));
}

DeviceMesh DeviceMesh::flatten(std::string name) const {
  MeshState::Axis flat{name.empty() ? fmt::format("{}", fmt::join(axis_names(), "_"))
                                    : std::move(name)};
  for (const auto& axis : state_->axes) {
    std::ranges::copy(axis.parts, std::back_inserter(flat.parts));
  }
  return MeshState::handle(state_->grid, std::vector{flat});
}

const World& DeviceMesh::world() const {
  return state_->grid->world;
}

int64_t DeviceMesh::ndim() const {
  return std::ssize(state_->axes);
}

std::vector<std::string> DeviceMesh::axis_names() const {
  std::vector<std::string> names;
  std::ranges::transform(state_->axes, std::back_inserter(names), &MeshState::Axis::name);
  return names;
}

int64_t DeviceMesh::size() const {
  int64_t size = 1;
  for (const auto& axis : state_->axes) {
    size *= state_->size_of(axis);
  }
  return size;
}

int64_t DeviceMesh::size(std::string_view axis) const {
  return (*this)[axis].size();
}

int64_t DeviceMesh::local_rank() const {
  const auto members = ranks();
  return std::ranges::find(members, world().rank()) - members.begin();
}

int64_t DeviceMesh::local_rank(std::string_view axis) const {
  return (*this)[axis].local_rank();
}

bool DeviceMesh::contains_this_rank() const {
  return state_->grid->has_this_rank();
}

std::vector<int64_t> DeviceMesh::ranks() const {
  const auto& grid = *state_->grid;
  const auto parts = flatten().state_->axes[0].parts;
  auto coordinates = state_->mask == grid.all_axes() ? grid.sizes : grid.coordinates();
  std::vector<int64_t> members;
  for (int64_t index = 0; index < size(); ++index) {
    int64_t rest = index;
    for (auto part = parts.rbegin(); part != parts.rend(); rest /= grid.sizes[*part++]) {
      coordinates[*part] = rest % grid.sizes[*part];
    }
    members.push_back(grid.rank_at(coordinates));
  }
  return members;
}

std::string DeviceMesh::to_string() const {
  std::vector<std::string> axes;
  for (const auto& axis : state_->axes) {
    axes.push_back(fmt::format("{}={}", axis.name, state_->size_of(axis)));
  }
  return fmt::format("DeviceMesh({})", fmt::join(axes, ", "));
}

bool DeviceMesh::operator==(const DeviceMesh& other) const {
  return state_->hash == other.state_->hash;
}

std::ostream& operator<<(std::ostream& stream, const DeviceMesh& mesh) {
  return stream << mesh.to_string();
}

}  // namespace tessera
