#include <set>

#include <ATen/core/Formatting.h>

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/layout/route.h>
#include <tessera/dtensor/tensor/access.h>
#include <tessera/runtime/support/error.h>

namespace tessera {

using namespace detail;

namespace {

using RankRegions = std::vector<std::pair<int64_t, Region>>;

constexpr size_t kMostBands = 16;

/// The ranges of one dim between which the holders change.
Intervals bands(const RankRegions& regions, size_t dim) {
  std::set<int64_t> edges;
  for (const auto& [rank, region] : regions) {
    for (const auto& interval : region[dim]) {
      edges.insert({interval.begin, interval.end});
    }
  }
  Intervals result;
  for (auto edge = edges.begin(); edge != edges.end() && std::next(edge) != edges.end(); ++edge) {
    result.push_back({*edge, *std::next(edge)});
  }
  return result;
}

std::string label(Interval band) {
  return fmt::format("{}:{}", band.begin, band.end);
}

/// A matrix as a table of its blocks, each showing the ranks that hold it.
std::string draw_table(const RankRegions& regions, const Intervals& rows,
                       const Intervals& columns) {
  std::vector<std::vector<std::string>> cells{{""}};
  std::ranges::transform(columns, std::back_inserter(cells[0]), label);
  for (const auto& row : rows) {
    auto& line = cells.emplace_back(1, label(row));
    for (const auto& column : columns) {
      Ranks holders;
      for (const auto& [rank, region] : regions) {
        if (product(sizes_of(intersect(region, {{row}, {column}}))) > 0) {
          holders.push_back(rank);
        }
      }
      line.push_back(name_ranks(holders));
    }
  }
  size_t width = 0;
  for (const auto& line : cells) {
    width = std::max(width, std::ranges::max(line, {}, &std::string::size).size());
  }
  std::string table;
  for (const auto& line : cells) {
    table += fmt::format("{:>{}} |\n", fmt::join(line, " | "), width);
  }
  return table;
}

}  // namespace

std::string DistributedTensor::describe() const {
  return fmt::format("{} {}", c10::toString(scalar_type()), state_of(*this)->spec->to_string());
}

std::string DistributedTensor::picture() const {
  const auto& spec = *state_of(*this)->spec;
  const auto& grid = spec.grid();
  RankRegions regions;
  for (const auto& peer : peers_along(grid.all_axes(), grid.sizes, Sizes(grid.ndim()))) {
    regions.emplace_back(grid.rank_at(peer), spec.layout.region(peer));
  }
  std::string text = describe() + "\n";
  if (dim() == 2 && numel() > 0) {
    const auto rows = bands(regions, 0);
    const auto columns = bands(regions, 1);
    if (rows.size() <= kMostBands && columns.size() <= kMostBands) {
      return text + draw_table(regions, rows, columns);
    }
  }
  for (const auto& [rank, region] : regions) {
    text += fmt::format("rank {}: {}\n", rank, to_string(region));
  }
  return text;
}

std::ostream& operator<<(std::ostream& stream, const DistributedTensor& tensor) {
  auto& state = *state_of(tensor);
  stream << tensor.describe();
  if (!state.spec->grid().has_this_rank() || is_stale(state) || state.initializer) {
    return stream << ", whose values are not on this rank now";
  }
  return stream << fmt::format(", of which rank {} holds {}:\n", tensor.mesh().world().rank(),
                               to_string(state.spec->region()))
                << state.local;
}

}  // namespace tessera
