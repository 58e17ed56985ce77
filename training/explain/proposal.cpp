#include <numeric>

#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/explain.h>
#include <tessera/training/explain/search.h>

namespace tessera::detail {
namespace {

constexpr size_t kMostDevices = 256;
constexpr size_t kProposals = 3;

/// The job with no more micro-batches than it takes to reach the peak of memory, each as large as
/// before. A dry run of that is quicker.
TrainOptions shortened(TrainOptions job) {
  const auto shorten = [](int64_t& rows, int64_t& parts, int64_t stages) {
    if (parts > stages + 1) {
      rows = (rows + parts - 1) / parts * (stages + 1);
      parts = stages + 1;
    }
  };
  auto& stages = job.stages;
  for (size_t line = 0; line < stages.tp.size(); ++line) {
    shorten(stages.batches[line], stages.micro_batches[line], std::ssize(stages.tp[line]));
    job.batch = std::reduce(stages.batches.begin(), stages.batches.end());
  }
  shorten(job.batch, job.micro_batches, stages.pp);
  return job;
}

/// The ranks that may be the fullest: of each stage, that with the least memory. Equal stages get
/// emptier after the second, until the last, which has the head.
std::set<int64_t> ranks_to_explain(const Proposal& proposal, const Cluster& cluster) {
  std::set<int64_t> ranks;
  for (const auto& stage : std::views::join(proposal.stages.ranks)) {
    ranks.insert(
        std::ranges::min(stage, {}, [&](int64_t rank) { return cluster.devices[rank].memory_gb; }));
  }
  if (const int64_t last = proposal.stages.pp - 1; ranks.empty()) {
    ranks = {0, std::min<int64_t>(1, last) * proposal.dims.size(), last * proposal.dims.size()};
  }
  return ranks;
}

/// Whether each rank's peak by `explain` fits its device.
bool confirm(Proposal& proposal, const TrainOptions& job, const Cluster& cluster) {
  const auto options = shortened(proposal.applied_to(job));
  const auto smallest = std::ranges::min(cluster.devices, {}, &Cluster::Device::memory_gb);
  for (const int64_t rank : ranks_to_explain(proposal, cluster)) {
    const int64_t peak = explain(options, rank).memory.peak;
    proposal.peak_bytes = std::max(proposal.peak_bytes, peak);
    const auto& device = proposal.stages.ranks.empty() ? smallest : cluster.devices[rank];
    if (static_cast<double>(peak) > kGiga * device.memory_gb) {
      return false;
    }
  }
  return true;
}

std::string flags_of_mesh(Proposal proposal) {
  proposal.recomputes = false;
  proposal.micro_batches = 1;
  return proposal.flags();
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
  std::vector<std::string> words;
  if (!stages.tp.empty()) {
    const auto json = [](const auto& lists) { return nlohmann::json(lists).dump(); };
    words.push_back(fmt::format(
        "--hetero-configs '{}' --pp-layouts '{}' --layer-partitions '{}' --pipeline-batches '{}' "
        "--pipeline-micro-batches '{}'",
        json(stages.tp), json(stages.ranks), json(stages.blocks), json(stages.batches),
        json(stages.micro_batches)));
  }
  for (const auto& [flag, count] :
       {std::pair("dp-replicate", dims.dp_replicate), std::pair("dp-shard", dims.dp_shard),
        std::pair("cp", dims.cp), std::pair("tp", dims.tp), std::pair("ep", dims.ep),
        std::pair("pp", stages.pp), std::pair("micro-batches", micro_batches)}) {
    if (count > 1) {
      words.push_back(fmt::format("--{} {}", flag, count));
    }
  }
  if (recomputes || words.empty()) {
    words.emplace_back(recomputes ? "--recompute block" : "--recompute none");
  }
  return fmt::to_string(fmt::join(words, " "));
}

TrainOptions Proposal::applied_to(TrainOptions job) const {
  job.dims = dims;
  job.stages = stages;
  job.micro_batches = micro_batches;
  job.plan.recompute = recomputes ? models::RecomputeMode::Block : models::RecomputeMode::None;
  return job;
}

Proposals propose(const TrainOptions& job, const Cluster& cluster) {
  const Demands costs(job, models::read_config(job.model));
  auto candidates = search_meshes(costs, cluster);
  if (std::ranges::count(cluster.devices, cluster.devices.at(0)) < std::ssize(cluster.devices)) {
    // That search fills devices to the brim of its estimate, so it runs with margins too.
    for (const double share : {1.0, 0.85, 0.7}) {
      auto smaller = cluster;
      for (auto& device : smaller.devices) {
        device.memory_gb *= share;
      }
      for (auto& candidate : search_unequal_pipelines(costs, smaller)) {
        candidate.fullness *= share;
        candidates.push_back(std::move(candidate));
      }
    }
  }
  std::ranges::stable_sort(candidates, {}, &Proposal::seconds);
  Proposals result;
  std::set<std::string> meshes;
  // Once a layout has proved too large, only those that seem clearly smaller are worth a dry run.
  double fullest = INFINITY;
  std::string refusal;
  for (auto& candidate : candidates) {
    if (result.best.size() == kProposals) {
      break;
    }
    if (candidate.fullness >= fullest || meshes.contains(flags_of_mesh(candidate))) {
      continue;
    }
    // A model may refuse some layouts, as one with batch norms does micro-batches.
    bool fits = false;
    if (auto error = failure_of([&] { fits = confirm(candidate, job, cluster); }); !error.empty()) {
      refusal =
          refusal.empty() ? fmt::format("{} is refused: {}", candidate.flags(), error) : refusal;
    } else if (fits) {
      meshes.insert(flags_of_mesh(candidate));
      result.best.push_back(candidate);
    } else {
      fullest = 0.97 * candidate.fullness;
    }
  }
  TESSERA_CHECK(!result.best.empty() || std::isfinite(fullest) || refusal.empty(),
                "the model takes no layout of these devices. {}", refusal);
  TESSERA_CHECK(!result.best.empty(),
                "no layout of these devices holds the model and a batch of {}. Add memory, shorten "
                "--seq, or try --dtype bf16 or --lora-rank.{}",
                job.batch, refusal.empty() ? "" : " " + refusal);
  if (!result.best[0].stages.tp.empty()) {
    result.even = dealt_evenly(result.best[0], costs, cluster);
  }
  return result;
}

}  // namespace tessera::detail
