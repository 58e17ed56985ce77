#include <nlohmann/json.hpp>

#include <tessera/dtensor/extension.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/training/checkpoint/catalogue.h>

namespace tessera::detail {

Catalogue::Catalogue(const World& world, const StateDict& state) {
  const auto held = nlohmann::json(shapes_of(state)).dump();
  uint64_t key = mix_bytes(0, held);
  std::set<int64_t> partners;
  for (const auto& [name, tensor] : state) {
    if (const auto* grid = grid_holding(tensor)) {
      key = mix(key, grid->id);
      partners.insert(grid->ranks.begin(), grid->ranks.end());
    }
  }
  auto& everyone = everyone_in(world);
  const auto keys = everyone.exchange("list their tensors",
                                      fmt::format("{}{}", partners.empty() ? "plain " : "", key));
  leader = std::ranges::find(keys, keys[world.rank()]) - keys.begin();

  // If no rank has a distributed tensor, all ranks must have the same tensors. Otherwise, a rank
  // with only plain ones is a pipeline stage that has no parameters to save.
  const bool are_all_plain =
      std::ranges::all_of(keys, [](const std::string& text) { return text.starts_with("plain"); });
  const auto& expected = are_all_plain ? everyone.ranks() : Ranks(partners.begin(), partners.end());
  const auto stranger = std::ranges::find_if(
      expected, [&](int64_t rank) { return keys[rank] != keys[world.rank()]; });
  auto card = leader == world.rank() ? held : "";
  if (stranger != expected.end()) {
    card = fmt::format(
        "Checkpointer: rank {} has {} tensors, whose names, shapes or meshes differ from those of "
        "rank {}.",
        world.rank(), state.size(), *stranger);
  }
  const auto cards = everyone.exchange("list their tensors", card);
  for (int64_t rank = 0; rank < world.size(); ++rank) {
    if (!cards[rank].empty()) {
      TESSERA_CHECK(cards[rank].starts_with('{'), "{}", cards[rank]);
      for (const auto& [name, shape] : nlohmann::json::parse(cards[rank]).get<Shapes>()) {
        const auto [known, is_new] = shapes.emplace(name, shape);
        TESSERA_CHECK(known->second == shape, "Checkpointer: {} has another shape on rank {}.",
                      name, rank);
        if (is_new && rank == leader) {
          own.insert(name);
        }
      }
    }
  }
}

}  // namespace tessera::detail
