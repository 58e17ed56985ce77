#include <fmt/ranges.h>

#include <tessera/pipeline/action_kinds.h>
#include <tessera/pipeline/stages.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

/// A layout may ask for a huge number of micro-batches, to get one for each row. The schedule that
/// is built only to learn the placement is capped at this many for each mesh.
constexpr int64_t kMostMicroBatchesToPlace = 256;

std::vector<size_t> stage_starts(const Chain& chain, const PipelineLayout& layout) {
  std::vector<std::string> names;
  for (const auto& segment : chain) {
    TESSERA_CHECK(!segment.modules.empty() && segment.forward,
                  "Pipeline: segment {} needs a module's name and a function.", names.size());
    names.push_back(segment.modules[0]);
  }
  std::vector<size_t> starts{0};
  for (const auto& point : layout.split_points) {
    const size_t start = std::ranges::find(names, point) - names.begin();
    TESSERA_CHECK(
        start > starts.back() && start < names.size(),
        "Pipeline: no stage can begin at \"{}\". Name later segments, in their order: {}.", point,
        fmt::join(names, ", "));
    starts.push_back(start);
  }
  starts.push_back(chain.size());
  return starts;
}

std::vector<int64_t> placement_in(const Schedule& schedule) {
  std::vector<int64_t> placement;
  for (int64_t stage = 0; stage < schedule.stages; ++stage) {
    placement.push_back(schedule.mesh_of(stage));
  }
  return placement;
}

std::vector<int64_t> ask_for_placement(const Scheduler& scheduler, const PipelineLayout& layout) {
  const int64_t meshes = std::ssize(layout.meshes);
  const int64_t stages = std::ssize(layout.split_points) + 1;
  auto asked =
      scheduler(meshes, stages, std::min(layout.micro_batches, kMostMicroBatchesToPlace * meshes));
  // Only the placement counts here. Each step checks the rest of its own schedule.
  asked.stages = stages;
  asked.actions.resize(meshes);
  auto placement = placement_in(asked);
  TESSERA_CHECK(std::ssize(std::set(placement.begin(), placement.end())) == meshes,
                "Pipeline: the placement {} must give each of the {} meshes a stage.", placement,
                meshes);
  return placement;
}

}  // namespace

std::set<size_t> Stages::neighbours_of(size_t mesh) const {
  std::set<size_t> neighbours;
  for (int64_t stage = 1; stage < count(); ++stage) {
    if (mesh_of(stage - 1) == mesh || mesh_of(stage) == mesh) {
      neighbours.insert({mesh_of(stage - 1), mesh_of(stage)});
    }
  }
  neighbours.erase(mesh);
  return neighbours;
}

std::vector<BatchPart> Stages::micro_batches_of(int64_t rows) const {
  const int64_t first = rows * share.begin / all_shares;
  const int64_t own_rows = rows * share.end / all_shares - first;
  const int64_t parts = std::min(most_micro_batches, own_rows);
  std::vector<BatchPart> micro_batches;
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t begin = own_rows * part / parts;
    micro_batches.push_back({first + begin, own_rows * (part + 1) / parts - begin});
  }
  return micro_batches;
}

Schedule Stages::schedule_for(const Scheduler& scheduler, int64_t micro_batches,
                              bool trains) const {
  auto schedule = scheduler(meshes, count(), micro_batches);
  TESSERA_CHECK(std::ssize(schedule.actions) == meshes && schedule.stages == count() &&
                    schedule.micro_batches == micro_batches,
                "Pipeline: the schedule must be for {} meshes, {} stages and {} micro-batches.",
                meshes, count(), micro_batches);
  TESSERA_CHECK(placement_in(schedule) == placement,
                "Pipeline: the schedule for {} micro-batches has the placement {}, but the "
                "parameters were placed by {}. Give the same for any number of micro-batches.",
                micro_batches, placement_in(schedule), placement);
  const auto is_backward = [](auto kind) { return traits_of(kind).is_only_for_training; };
  TESSERA_CHECK(!trains || std::ranges::any_of(schedule.kinds, is_backward),
                "Pipeline: forward_backward needs a schedule with backward passes.");
  return schedule;
}

std::vector<Stages> place_stages(const Chain& chain, const PipelineLayouts& layouts,
                                 const Scheduler& scheduler) {
  std::vector<Stages> pipelines;
  size_t meshes = 0;
  int64_t shares = 0;
  for (const auto& layout : layouts) {
    pipelines.push_back({.starts = stage_starts(chain, layout),
                         .placement = ask_for_placement(scheduler, layout),
                         .first_mesh = meshes,
                         .meshes = std::ssize(layout.meshes),
                         .most_micro_batches = layout.micro_batches,
                         .share = {shares, shares + layout.batch_share}});
    meshes += layout.meshes.size();
    shares += layout.batch_share;
  }
  for (auto& stages : pipelines) {
    stages.all_shares = shares;
  }
  return pipelines;
}

std::vector<std::set<size_t>> meshes_of_segments(const std::vector<Stages>& pipelines) {
  std::vector<std::set<size_t>> meshes(pipelines[0].starts.back());
  for (const auto& stages : pipelines) {
    for (int64_t stage = 0; stage < stages.count(); ++stage) {
      for (size_t segment = stages.starts[stage]; segment < stages.starts[stage + 1]; ++segment) {
        meshes[segment].insert(stages.mesh_of(stage));
      }
    }
  }
  return meshes;
}

}  // namespace tessera::detail
