#pragma once

#include <map>
#include <typeindex>

#include <tessera/runtime/comm/group.h>
#include <tessera/runtime/comm/transport.h>
#include <tessera/runtime/world.h>

namespace tessera::detail {

/// What the handles of one world share.
struct WorldState {
  static WorldState& of(const World& world) { return *world.state_; }
  static World handle(std::shared_ptr<WorldState> state) { return World(std::move(state)); }

  int64_t rank;
  int64_t size;
  int64_t local_rank;
  WorldOptions options;
  c10::Device device;
  /// No two worlds of a process share it, since cached decisions hold one rank's view of one world.
  /// Real worlds count up from 0, alike on all ranks, and dry runs count down from -1.
  int64_t id;
  const Transport* transport;
  std::mutex mutex;
  std::map<Ranks, Group> groups;
  std::map<Ranks, Group> links;
  /// Recursive, since one part may ask for another as it is made.
  std::recursive_mutex parts_mutex;
  std::map<std::type_index, std::shared_ptr<void>> parts;
};

/// The world's one object of type `Part`, in which a higher layer keeps its state. The first call
/// makes it, and passes it the world if it takes one. It must not keep that World, since the
/// reference cycle would never be freed.
template <typename Part>
std::shared_ptr<Part> part_of(const World& world) {
  auto& state = WorldState::of(world);
  const std::scoped_lock lock(state.parts_mutex);
  auto& part = state.parts[typeid(Part)];
  if (!part) {
    if constexpr (std::is_constructible_v<Part, const World&>) {
      part = std::make_shared<Part>(world);
    } else {
      part = std::make_shared<Part>();
    }
  }
  return std::static_pointer_cast<Part>(part);
}

/// The group of these ranks, this one among them.
Group& group_of(const World& world, const Ranks& ranks);
Group& everyone_in(const World& world);
/// A group apart from all others, for messages in one direction over shared memory or Gloo.
Group& link_between(const World& world, int64_t sender, int64_t receiver);

/// One CPU rank of a world whose collectives move nothing.
World dry_run_world(int64_t rank, int64_t size);
bool is_dry_run(const World& world);

}  // namespace tessera::detail
