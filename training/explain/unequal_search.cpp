#include <numeric>

#include <tessera/runtime/support/error.h>
#include <tessera/training/explain/search.h>

namespace tessera::detail {
namespace {

using RankList = std::vector<int64_t>;

/// Fewer tokens than this in a micro-batch leave matrix products short of full speed.
constexpr int64_t kEfficientTokens = 256;

/// One pipeline of a candidate.
struct Line {
  std::vector<RankList> stages;
  std::vector<int64_t> blocks;
  int64_t batch = 0;
};

class Search {
 public:
  Search(const Demands& costs, const Cluster& cluster, bool recomputes)
      : costs_(costs),
        cluster_(cluster),
        recomputes_(recomputes),
        smallest_micro_batch_(std::max<int64_t>(kEfficientTokens / costs.length, 1)) {}

  /// Assigns blocks to stages, and then sequences to pipelines, greedily: each goes where it fits
  /// in memory and gives the shortest time.
  void balance(std::vector<Line>& lines, int64_t batch) const {
    for (auto& line : lines) {
      line.blocks.assign(line.stages.size(), 1);
      line.batch = std::max<int64_t>(batch / std::ssize(lines), 1);
      for (int64_t dealt = std::ssize(line.stages); dealt < costs_.depth; ++dealt) {
        const auto harm = [&](size_t stage) {
          ++line.blocks[stage];
          const std::pair result(std::max(fullness(line, stage), 1.0), sequence_time(line, stage));
          --line.blocks[stage];
          return result;
        };
        ++line.blocks[std::ranges::min(std::views::iota(size_t{0}, line.stages.size()), {}, harm)];
      }
      line.batch = 1;
    }
    for (int64_t dealt = std::ssize(lines); dealt < batch; ++dealt) {
      ++std::ranges::min_element(lines, {}, [&](Line line) {
          ++line.batch;
          return step_seconds(line, lines.size());
        })->batch;
    }
  }

  Proposal proposal(const std::vector<Line>& lines) const {
    Proposal result{.recomputes = recomputes_};
    for (const auto& line : lines) {
      auto& degrees = result.stages.tp.emplace_back();
      for (const auto& ranks : line.stages) {
        degrees.push_back(std::ssize(ranks));
      }
      result.stages.ranks.push_back(line.stages);
      result.stages.blocks.push_back(line.blocks);
      result.stages.batches.push_back(line.batch);
      result.stages.micro_batches.push_back(micro_batches(line));
      result.seconds = std::max(result.seconds, step_seconds(line, lines.size()));
      for (size_t stage = 0; stage < line.stages.size(); ++stage) {
        result.fullness = std::max(result.fullness, fullness(line, stage));
      }
    }
    return result;
  }

 private:
  int64_t micro_batches(const Line& line) const {
    return std::max(line.batch / smallest_micro_batch_,
                    std::min(line.batch, std::ssize(line.stages)));
  }

  /// The ranks of a stage work in step, so the weakest sets the limit.
  double capacity(const RankList& ranks, double Cluster::Device::* what) const {
    const auto of = [&](int64_t rank) { return cluster_.devices[rank].*what; };
    return kGiga * of(std::ranges::min(ranks, {}, of)) * static_cast<double>(ranks.size());
  }

  double link_seconds(double numbers) const {
    return cluster_.seconds_to_send(costs_.number_bytes * numbers);
  }

  double weights(const Line& line, size_t stage) const {
    const int tables = (stage == 0 ? 1 : 0) + (stage + 1 == line.stages.size() ? 1 : 0);
    return static_cast<double>(line.blocks[stage]) * costs_.block_weights +
           tables * costs_.table_weights;
  }

  double sequence_time(const Line& line, size_t stage) const {
    const auto blocks = static_cast<double>(line.blocks[stage]);
    const auto degree = static_cast<double>(line.stages[stage].size());
    const double flops = blocks * costs_.flops_of_block(recomputes_) +
                         (stage + 1 == line.stages.size() ? costs_.head_flops : 0);
    // A block has four all-gathers and four reduce-scatters.
    return flops / capacity(line.stages[stage], &Cluster::Device::speed) +
           link_seconds(costs_.boundary * (2 + 8 * blocks * (degree - 1) / degree));
  }

  /// The share of a stage's memory that it needs under 1F1B.
  double fullness(const Line& line, size_t stage) const {
    const int64_t parts = micro_batches(line);
    const int64_t rows = (line.batch + parts - 1) / parts;
    const int64_t live = std::min<int64_t>(parts, static_cast<int64_t>(line.stages.size() - stage));
    return (costs_.state_bytes * weights(line, stage) +
            static_cast<double>(rows) *
                costs_.activation_bytes(line.blocks[stage] * live, recomputes_)) /
           capacity(line.stages[stage], &Cluster::Device::memory_gb);
  }

  /// One micro-batch passes all stages, and the rest follow at the pace of the slowest.
  double step_seconds(const Line& line, size_t pipelines) const {
    double passage = 0;
    double slowest = 0;
    double update = 0;
    for (size_t stage = 0; stage < line.stages.size(); ++stage) {
      if (fullness(line, stage) > 1) {
        return INFINITY;
      }
      passage += sequence_time(line, stage);
      slowest = std::max(slowest, sequence_time(line, stage));
      const auto& ranks = line.stages[stage];
      const double own = weights(line, stage);
      update = std::max(
          update, own * costs_.update_flops / capacity(ranks, &Cluster::Device::speed) +
                      cluster_.seconds_to_send(pipelines > 1 ? 2 * costs_.gradient_bytes * own /
                                                                   static_cast<double>(ranks.size())
                                                             : 0));
    }
    const auto parts = static_cast<double>(micro_batches(line));
    return (passage + (parts - 1) * slowest) * static_cast<double>(line.batch) / parts + update;
  }

  const Demands& costs_;
  const Cluster& cluster_;
  bool recomputes_;
  int64_t smallest_micro_batch_;
};

/// Stages of up to `degree` ranks of like speed, the fastest first.
std::vector<RankList> group_ranks(const Cluster& cluster, int64_t degree) {
  RankList ranks(cluster.devices.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  const auto speed = [&](int64_t rank) { return cluster.devices[rank].speed; };
  std::ranges::stable_sort(ranks, std::greater(), speed);
  std::vector<RankList> groups;
  for (const int64_t rank : ranks) {
    if (groups.empty() || std::ssize(groups.back()) == degree ||
        speed(rank) < 0.8 * speed(groups.back()[0])) {
      groups.emplace_back();
    }
    groups.back().push_back(rank);
  }
  return groups;
}

}  // namespace

std::vector<Proposal> search_unequal_pipelines(const Demands& costs, const Cluster& cluster) {
  TESSERA_CHECK(costs.batch <= 1 << 13, "for unlike devices, --batch is {} at most.", 1 << 13);
  std::vector<Proposal> found;
  for (int64_t degree = 1; degree <= std::min(costs.heads, kMostTensorRanks); degree *= 2) {
    const auto groups = group_ranks(cluster, degree);
    const int64_t count = std::ssize(groups);
    for (int64_t pipelines = (count + costs.depth - 1) / costs.depth;
         pipelines <= std::min(count, costs.batch); ++pipelines) {
      // Each pipeline gets devices of all speeds, or of like speed.
      for (const bool mixes : {true, false}) {
        std::vector<Line> lines(pipelines);
        // The last stage has the head too, so it gets the fastest.
        for (int64_t group = count; group-- > 0;) {
          lines[mixes ? group % pipelines : group * pipelines / count].stages.push_back(
              groups[group]);
        }
        for (const bool recomputes : {false, true}) {
          const Search search(costs, cluster, recomputes);
          search.balance(lines, costs.batch);
          if (auto proposal = search.proposal(lines); std::isfinite(proposal.seconds)) {
            found.push_back(std::move(proposal));
          }
        }
      }
    }
  }
  return found;
}

Proposal dealt_evenly(const Proposal& proposal, const Demands& costs, const Cluster& cluster) {
  const auto& ranks = proposal.stages.ranks;
  const auto batches = deal_evenly(costs.batch, std::ssize(ranks));
  std::vector<Line> lines;
  for (const auto& stages : ranks) {
    lines.push_back({stages, deal_evenly(costs.depth, std::ssize(stages)), batches[lines.size()]});
  }
  return Search(costs, cluster, proposal.recomputes).proposal(lines);
}

}  // namespace tessera::detail
