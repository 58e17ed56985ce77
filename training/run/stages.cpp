#include <numeric>

#include <fmt/ranges.h>

#include <tessera/models/exported/language_model.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/run/stages.h>
#include <tessera/training/trainer.h>

namespace tessera::detail {
namespace {

using Counts = std::vector<int64_t>;

int64_t total_of(const Counts& counts) {
  return std::reduce(counts.begin(), counts.end());
}

void check_lists(const TrainOptions& options, size_t pipelines) {
  const auto& stages = options.stages;
  TESSERA_CHECK(stages.tp.empty() || (stages.pp == 1 && options.dims.tp == 1),
                "--hetero-configs gives the stages and their degrees, so leave out --pp and --tp.");
  for (const auto& [flag, size] :
       {std::pair("--layer-partitions", stages.blocks.size()),
        std::pair("--pp-layouts", stages.ranks.size()),
        std::pair("--pipeline-batches", stages.batches.size()),
        std::pair("--pipeline-micro-batches", stages.micro_batches.size())}) {
    TESSERA_CHECK(size == 0 || size == pipelines,
                  "{} needs an entry for each of the {} pipelines, but has {}.", flag, pipelines,
                  size);
  }
}

int64_t stages_of_a_mesh(const StageOptions& stages) {
  if (stages.schedule == ScheduleKind::ZeroBubbleV) {
    return 2;
  }
  return stages.schedule == ScheduleKind::Interleaved ? stages.virtual_stages : 1;
}

std::vector<std::string> split_points(const models::ModelConfig& config, int64_t meshes,
                                      int64_t turns, const Counts* given) {
  const int64_t stages = meshes * turns;
  const int64_t depth = models::block_count(config);
  TESSERA_CHECK(stages <= 1 || !is_exported(config),
                "an exported model cannot be split into stages. Use --tp and --dp-shard.");
  TESSERA_CHECK(stages > 0 && stages <= depth,
                "a pipeline has {} stages{}, but needs from 1 to {}, the model's number of blocks.",
                stages, turns > 1 ? fmt::format(" ({} a rank under this --schedule)", turns) : "",
                depth);
  const auto blocks = given != nullptr ? *given : deal_evenly(depth, stages);
  TESSERA_CHECK(
      std::ssize(blocks) == stages && total_of(blocks) == depth && std::ranges::min(blocks) > 0,
      "--layer-partitions: {} must give each of {} stages a block or more, and add up to the "
      "model's {} blocks, as {} does.",
      blocks, stages, depth, deal_evenly(depth, stages));
  std::vector<std::string> points;
  for (int64_t stage = 0, first = 0; stage + 1 < stages; ++stage) {
    points.push_back(models::block_name(config, first += blocks[stage]));
  }
  return points;
}

}  // namespace

Counts deal_evenly(int64_t total, int64_t parts) {
  Counts counts(parts, total / parts);
  std::fill_n(counts.begin(), total % parts, total / parts + 1);
  return counts;
}

PipelineLayouts lay_out(const TrainOptions& options, const models::ModelConfig& config) {
  const auto& stages = options.stages;
  const auto degrees =
      stages.tp.empty() ? std::vector<Counts>(1, Counts(stages.pp, options.dims.tp)) : stages.tp;
  check_lists(options, degrees.size());
  TESSERA_CHECK(options.dims.ep == 1 || config.outline().mixtures > 0,
                "--ep needs a model with experts, and {} has none.", options.model.string());
  const auto batches =
      stages.batches.empty() ? deal_evenly(options.batch, std::ssize(degrees)) : stages.batches;
  TESSERA_CHECK(total_of(batches) == options.batch,
                "--pipeline-batches add up to {}, but --batch is {}. Leave out --batch.",
                total_of(batches), options.batch);
  PipelineLayouts layouts(degrees.size());
  for (size_t index = 0; index < layouts.size(); ++index) {
    auto& layout = layouts[index];
    layout.meshes.assign(degrees[index].size(), options.dims);
    for (size_t mesh = 0; mesh < layout.meshes.size(); ++mesh) {
      layout.meshes[mesh].tp = degrees[index][mesh];
    }
    layout.split_points = split_points(config, std::ssize(layout.meshes), stages_of_a_mesh(stages),
                                       stages.blocks.empty() ? nullptr : &stages.blocks[index]);
    layout.batch_share = batches[index];
    layout.micro_batches =
        stages.micro_batches.empty() ? options.micro_batches : stages.micro_batches[index];
    if (!stages.ranks.empty()) {
      layout.ranks = stages.ranks[index];
    }
  }
  place_ranks(layouts);
  return layouts;
}

Scheduler scheduler_of(const StageOptions& stages) {
  switch (stages.schedule) {
    case ScheduleKind::GPipe:
      return gpipe;
    case ScheduleKind::ZeroBubble:
      return zero_bubble;
    case ScheduleKind::ZeroBubbleV:
      return zero_bubble_v;
    default:
      return one_f_one_b;
  }
}

int64_t count_ranks(const TrainOptions& options) {
  int64_t count = 0;
  for (const auto& ranks : place_ranks(lay_out(options, models::read_config(options.model)))) {
    count += std::ssize(ranks);
  }
  return count;
}

}  // namespace tessera::detail
