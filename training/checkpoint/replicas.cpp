#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/values.h>
#include <tessera/training/checkpoint/fingerprint.h>
#include <tessera/training/checkpoint/replicas.h>

namespace tessera::detail {
namespace {

std::string explain_difference(const std::string& name, int64_t rank, int64_t other) {
  if (name == kGeneratorName) {
    return fmt::format(
        "cannot save a checkpoint: LibTorch's default generators differ between ranks {} and {}, "
        "and only one is saved. Seed and use it alike on every rank, and give per-rank "
        "augmentation an at::Generator of its own.",
        rank, other);
  }
  return fmt::format(
      "cannot save a checkpoint: the copies of {} on ranks {} and {} differ, and only one is "
      "saved. Give every rank the same learning rate and writes, and shard a tensor that is meant "
      "to differ by rank. For ranks on unlike processors, set CheckpointOptions::allows_drift.",
      name, rank, other);
}

}  // namespace

PieceSums PieceSums::of(const Piece& piece) {
  uint64_t region = 1;
  for (const auto& set : piece.region) {
    region = mix(region, set.size());
    for (const auto& interval : set) {
      region = mix(mix(region, interval.begin), interval.end);
    }
  }
  return {static_cast<int64_t>(region), static_cast<int64_t>(checksum_of(bytes_of(piece.values)))};
}

void check_replicas_agree(const World& world, const Shapes& shapes,
                          const std::map<std::string, PieceSums>& held) {
  std::vector<int64_t> own;
  for (const auto& [name, shape] : shapes) {
    // Ranks that lack the tensor, or do not compare it, agree on zeros.
    const auto sums = held.contains(name) ? held.at(name) : PieceSums();
    own.insert(own.end(), {sums.region, sums.values});
  }
  const auto all = everyone_in(world).share(own);
  size_t column = 0;
  for (const auto& [name, shape] : shapes) {
    std::map<int64_t, int64_t> first_holders;
    for (int64_t rank = 0; rank < world.size(); ++rank) {
      const int64_t first = first_holders.try_emplace(all[rank][column], rank).first->second;
      if (all[rank][column + 1] != all[first][column + 1]) {
        fail_everywhere(explain_difference(name, first, rank));
      }
    }
    column += 2;
  }
}

}  // namespace tessera::detail
