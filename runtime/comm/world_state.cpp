#include <atomic>
#include <numeric>

#include <fmt/format.h>

#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/hash.h>

namespace tessera::detail {
namespace {

Group& find_or_add_group(const World& world, const Ranks& ranks, bool is_link) {
  auto& state = WorldState::of(world);
  const std::scoped_lock lock(state.mutex);
  auto& known = is_link ? state.links : state.groups;
  if (const auto found = known.find(ranks); found != known.end()) {
    return found->second;
  }
  const Membership members{
      .ranks = ranks,
      .index = std::ranges::find(ranks, state.rank) - ranks.begin(),
      .key = fmt::format("world{}/{:x}", state.id, mix_all(is_link ? 1 : 0, ranks)),
      .timeout = state.options.timeout,
      .is_link = is_link,
      .transport = state.transport};
  return known.try_emplace(ranks, members, state.options.backend).first->second;
}

}  // namespace

Group& group_of(const World& world, const Ranks& ranks) {
  return find_or_add_group(world, ranks, /*is_link=*/false);
}

Group& everyone_in(const World& world) {
  Ranks ranks(world.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return group_of(world, ranks);
}

Group& link_between(const World& world, int64_t sender, int64_t receiver) {
  return find_or_add_group(world, {sender, receiver}, /*is_link=*/true);
}

World dry_run_world(int64_t rank, int64_t size) {
  static std::atomic<int64_t> last_id = 0;
  return WorldState::handle(std::make_shared<WorldState>(rank, size, 0, WorldOptions{}, at::kCPU,
                                                         --last_id, &rehearsing_transport()));
}

bool is_dry_run(const World& world) {
  return !WorldState::of(world).transport->has_peers();
}

}  // namespace tessera::detail
