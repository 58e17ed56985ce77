#include <array>
#include <ostream>

#include <fmt/format.h>

#include <tessera/dtensor/placement.h>

namespace tessera {

std::string to_string(const Placement& placement) {
  if (const auto* partial = std::get_if<Partial>(&placement)) {
    return fmt::format("Partial({})", to_string(partial->op));
  }
  const auto* shard = std::get_if<Shard>(&placement);
  if (shard == nullptr) {
    return "Replicate()";
  }
  if (shard->options == ShardOptions{}) {
    return fmt::format("Shard({})", shard->dim);
  }
  return fmt::format("Shard({}, blocks={}, unit={}{}{}{})", shard->dim, shard->options.blocks,
                     shard->options.unit, shard->options.balanced ? ", balanced" : "",
                     shard->options.first_block > 1
                         ? fmt::format(", first_block={}", shard->options.first_block)
                         : "",
                     shard->options.zigzag ? ", zigzag" : "");
}

std::string to_string(const Placements& placements) {
  std::string text;
  for (const auto& placement : placements) {
    text += (text.empty() ? "" : ", ") + to_string(placement);
  }
  return "[" + text + "]";
}

std::ostream& operator<<(std::ostream& stream, const Placement& placement) {
  return stream << to_string(placement);
}

std::ostream& operator<<(std::ostream& stream, const Placements& placements) {
  return stream << to_string(placements);
}

}  // namespace tessera
