#include <algorithm>
#include <numeric>
#include <set>

#include <tessera/dtensor/parallel_mesh.h>
#include <tessera/pipeline/layout.h>
#include <tessera/runtime/support/error.h>

namespace tessera {
namespace {

constexpr int64_t kMostRanks = 1 << 20;

void check_pipeline(const PipelineLayout& layout, size_t index) {
  const size_t stages = layout.split_points.size() + 1;
  TESSERA_CHECK(!layout.meshes.empty() && stages % layout.meshes.size() == 0,
                "pipeline {} has {} stages for {} meshes. Give each mesh equally many.", index,
                stages, layout.meshes.size());
  TESSERA_CHECK(layout.batch_share > 0,
                "pipeline {} has an empty batch. Give it a sequence or more, or remove it.", index);
  TESSERA_CHECK(layout.micro_batches > 0, "pipeline {} needs 1 micro-batch or more, not {}.", index,
                layout.micro_batches);
  TESSERA_CHECK(layout.ranks.empty() || layout.ranks.size() == layout.meshes.size(),
                "pipeline {} has {} meshes, but ranks for {}. List the ranks of each.", index,
                layout.meshes.size(), layout.ranks.size());
  for (const auto& dims : layout.meshes) {
    const auto degrees = {dims.dp_replicate, dims.dp_shard, dims.tp, dims.cp};
    TESSERA_CHECK(std::min(degrees) > 0 && std::max(degrees) <= kMostRanks,
                  "pipeline {}: each degree must be between 1 and {}.", index, kMostRanks);
    detail::check_expert_degree(dims);
  }
}

}  // namespace

PipelineLayout PipelineLayout::split_at(std::vector<std::string> segments) {
  return {.meshes = std::vector<ParallelDims>(segments.size() + 1),
          .split_points = std::move(segments)};
}

PipelineLayout PipelineLayout::unsplit(const ParallelDims& dims) {
  return {.meshes = {dims}};
}

PipelineLayout PipelineLayout::on_meshes(int64_t count, const ParallelDims& dims) const {
  TESSERA_CHECK(count > 0 && count <= kMostRanks,
                "on_meshes: a pipeline has between 1 and {} meshes, not {}.", kMostRanks, count);
  return on_meshes(std::vector(count, dims));
}

PipelineLayout PipelineLayout::on_meshes(std::vector<ParallelDims> dims_of_each) const {
  auto changed = *this;
  changed.meshes = std::move(dims_of_each);
  return changed;
}

PipelineLayout PipelineLayout::on_ranks(std::vector<std::vector<int64_t>> ranks_of_each) const {
  auto changed = *this;
  changed.ranks = std::move(ranks_of_each);
  return changed;
}

PipelineLayout PipelineLayout::with_batch_share(int64_t share) const {
  auto changed = *this;
  changed.batch_share = share;
  return changed;
}

PipelineLayout PipelineLayout::with_micro_batches(int64_t count) const {
  auto changed = *this;
  changed.micro_batches = count;
  return changed;
}

std::vector<std::vector<int64_t>> detail::place_ranks(const PipelineLayouts& layouts) {
  TESSERA_CHECK(!layouts.empty(), "there must be at least one pipeline.");
  std::vector<std::vector<int64_t>> placed;
  int64_t total = 0;
  for (size_t index = 0; index < layouts.size(); ++index) {
    const auto& layout = layouts[index];
    check_pipeline(layout, index);
    for (size_t mesh = 0; mesh < layout.meshes.size(); ++mesh) {
      const int64_t size = layout.meshes[mesh].size();
      TESSERA_CHECK(total + size <= kMostRanks, "a job has {} ranks at most.", kMostRanks);
      auto& ranks = placed.emplace_back(size);
      std::iota(ranks.begin(), ranks.end(), std::exchange(total, total + size));
      if (!layout.ranks.empty()) {
        ranks = layout.ranks[mesh];
      }
      TESSERA_CHECK(std::ssize(ranks) == size,
                    "stage {} of pipeline {} needs {} ranks for its degrees, but {} are listed.",
                    mesh, index, size, ranks.size());
    }
  }
  std::set<int64_t> seen;
  for (const auto& ranks : placed) {
    for (const int64_t rank : ranks) {
      TESSERA_CHECK(rank >= 0 && rank < total && seen.insert(rank).second,
                    "rank {} is {}. List each of the ranks 0 to {} once.", rank,
                    seen.contains(rank) ? "used twice" : "out of range", total - 1);
    }
  }
  return placed;
}

std::vector<DeviceMesh> detail::all_meshes(const World& world, const PipelineLayouts& layouts) {
  const auto placed = place_ranks(layouts);
  if (placed.size() == 1 && layouts[0].ranks.empty()) {
    return {layouts[0].meshes[0].build_mesh(world)};
  }
  int64_t needed = 0;
  for (const auto& ranks : placed) {
    needed += std::ssize(ranks);
  }
  TESSERA_CHECK(needed == world.size(),
                "the stages need {} ranks, but there are {}. Change the degrees, or start that "
                "many with `tessera run -n {}`.",
                needed, world.size(), needed);
  std::vector<DeviceMesh> meshes;
  for (const auto& layout : layouts) {
    for (const auto& dims : layout.meshes) {
      meshes.push_back(ParallelMesh::build(world, dims, placed[meshes.size()]));
    }
  }
  return meshes;
}

DeviceMesh stage_mesh(const World& world, const PipelineLayouts& layouts) {
  const auto meshes = detail::all_meshes(world, layouts);
  return *std::ranges::find_if(meshes, &DeviceMesh::contains_this_rank);
}

}  // namespace tessera
