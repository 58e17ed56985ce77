#include <numeric>

#include <fmt/ranges.h>

#include <tessera/models/language_model.h>
#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/explain/proposal.h>
#include <tessera/training/options/costs.h>
#include <tessera/training/run/stages.h>

namespace tessera::detail {
namespace {

using RankList = std::vector<int64_t>;

constexpr size_t kMostDevices = 256;
constexpr double kGiga = 1e9;
constexpr double kFloatBytes = 4;
/// A weight, its gradient and Adam's two moments.
constexpr double kStateBytes = 4 * kFloatBytes;
/// Clipping and Adam are bound by memory, and take as long as about this many operations a weight.
constexpr double kUpdateFlops = 300;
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
  Search(const Costs& costs, const Cluster& cluster, int64_t length)
      : costs_(costs),
        cluster_(cluster),
        smallest_micro_batch_(std::max<int64_t>(kEfficientTokens / length, 1)) {}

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
    Proposal result{.seconds = 0};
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
    return kFloatBytes * numbers / (kGiga * cluster_.link_gb_per_s);
  }

  double weights(const Line& line, size_t stage) const {
    const int tables = (stage == 0 ? 1 : 0) + (stage + 1 == line.stages.size() ? 1 : 0);
    return static_cast<double>(line.blocks[stage]) * costs_.block_weights +
           tables * costs_.table_weights;
  }

  double sequence_time(const Line& line, size_t stage) const {
    const auto blocks = static_cast<double>(line.blocks[stage]);
    const auto degree = static_cast<double>(line.stages[stage].size());
    const double flops =
        blocks * costs_.block_flops + (stage + 1 == line.stages.size() ? costs_.head_flops : 0);
    // A block has four all-gathers and four reduce-scatters.
    return flops / capacity(line.stages[stage], &Cluster::Device::speed) +
           link_seconds(costs_.boundary * (2 + 8 * blocks * (degree - 1) / degree));
  }

  /// The share of a stage's memory that it needs under 1F1B.
  double fullness(const Line& line, size_t stage) const {
    const int64_t parts = micro_batches(line);
    const int64_t rows = (line.batch + parts - 1) / parts;
    const int64_t live = std::min<int64_t>(parts, static_cast<int64_t>(line.stages.size() - stage));
    const double activations = static_cast<double>(line.blocks[stage]) * costs_.block_activations +
                               (stage + 1 == line.stages.size() ? costs_.head_activations : 0);
    return (kStateBytes * weights(line, stage) +
            kFloatBytes * activations * static_cast<double>(rows * live)) /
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
          update,
          own * kUpdateFlops / capacity(ranks, &Cluster::Device::speed) +
              link_seconds(pipelines > 1 ? 2 * own / static_cast<double>(ranks.size()) : 0));
    }
    const auto parts = static_cast<double>(micro_batches(line));
    return (passage + (parts - 1) * slowest) * static_cast<double>(line.batch) / parts + update;
  }

  const Costs& costs_;
  const Cluster& cluster_;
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

Cluster read_cluster(const std::filesystem::path& path) {
  const auto file = read_json(path);
  const auto positive = [&](const nlohmann::json& object, const char* key) {
    TESSERA_CHECK(object.contains(key) && object[key].is_number() && object[key] > 0,
                  "{}: \"{}\" must be a positive number in {}.", path.string(), key,
                  object.dump().substr(0, 200));
    return object[key].get<double>();
  };
  const auto check_keys = [&](const nlohmann::json& object, const char* first, const char* second) {
    for (const auto& item : object.items()) {
      TESSERA_CHECK(item.key() == first || item.key() == second,
                    "{}: unknown key \"{}\". The keys are {} and {}.", path.string(), item.key(),
                    first, second);
    }
  };
  check_keys(file, "devices", "link_gb_per_s");
  const auto devices = file.value("devices", nlohmann::json());
  TESSERA_CHECK(devices.is_array() && !devices.empty() && devices.size() <= kMostDevices,
                "{}: \"devices\" must list 1 to {} devices, each with a speed and a memory_gb.",
                path.string(), kMostDevices);
  Cluster cluster;
  for (const auto& device : devices) {
    if (device.is_object()) {
      check_keys(device, "speed", "memory_gb");
    }
    cluster.devices.push_back({positive(device, "speed"), positive(device, "memory_gb")});
  }
  if (file.contains("link_gb_per_s")) {
    cluster.link_gb_per_s = positive(file, "link_gb_per_s");
  }
  return cluster;
}

std::string Proposal::flags() const {
  const auto json = [](const auto& lists) { return nlohmann::json(lists).dump(); };
  return fmt::format(
      "--hetero-configs '{}' --pp-layouts '{}' --layer-partitions '{}' --pipeline-batches '{}' "
      "--pipeline-micro-batches '{}'",
      json(stages.tp), json(stages.ranks), json(stages.blocks), json(stages.batches),
      json(stages.micro_batches));
}

Proposals propose(const models::ModelConfig& config, const Cluster& cluster, int64_t batch,
                  int64_t length) {
  const Costs costs(config, length);
  const Search search(costs, cluster, length);
  std::vector<Line> winner;
  double least = INFINITY;
  for (int64_t degree = 1; degree <= std::min<int64_t>(costs.heads, 8); degree *= 2) {
    const auto groups = group_ranks(cluster, degree);
    const int64_t count = std::ssize(groups);
    for (int64_t pipelines = (count + costs.depth - 1) / costs.depth;
         pipelines <= std::min(count, batch); ++pipelines) {
      // Each pipeline gets devices of all speeds, or of like speed.
      for (const bool mixes : {true, false}) {
        std::vector<Line> lines(pipelines);
        // The last stage has the head too, so it gets the fastest.
        for (int64_t group = count; group-- > 0;) {
          lines[mixes ? group % pipelines : group * pipelines / count].stages.push_back(
              groups[group]);
        }
        search.balance(lines, batch);
        if (const double seconds = search.proposal(lines).seconds; seconds < least) {
          least = seconds;
          winner = std::move(lines);
        }
      }
    }
  }
  TESSERA_CHECK(!winner.empty(),
                "no layout of these devices holds the model and a batch of {}. Add memory, shorten "
                "--seq, or raise --batch so that each pipeline has a sequence.",
                batch);
  const auto best = search.proposal(winner);
  const auto batches = deal_evenly(batch, std::ssize(winner));
  for (size_t index = 0; index < winner.size(); ++index) {
    winner[index].blocks = deal_evenly(costs.depth, std::ssize(winner[index].stages));
    winner[index].batch = batches[index];
  }
  return {best, search.proposal(winner)};
}

}  // namespace tessera::detail
