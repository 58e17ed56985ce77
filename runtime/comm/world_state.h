#pragma once

#include <map>

#include <tessera/runtime/comm/group.h>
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
  /// No two worlds of a process share it, since cached plans hold one rank's view of one world.
  /// Real worlds count up from 0, alike on all ranks, and dry runs count down from -1.
  int64_t id;
  std::mutex mutex;
  std::map<Ranks, Group> groups;
  std::map<Ranks, Group> links;
};

/// The group of these ranks, this one among them.
Group& group_of(const World& world, const Ranks& ranks);
Group& everyone_in(const World& world);
/// A group apart from all others, for messages in one direction over shared memory or Gloo.
Group& link_between(const World& world, int64_t sender, int64_t receiver);

/// One CPU rank of a world whose collectives move nothing.
World dry_run_world(int64_t rank, int64_t size);
bool is_dry_run(const World& world);

}  // namespace tessera::detail
