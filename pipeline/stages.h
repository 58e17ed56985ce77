#pragma once

#include <set>

#include <tessera/pipeline/chain.h>
#include <tessera/pipeline/layout.h>
#include <tessera/pipeline/schedule.h>
#include <tessera/runtime/support/region.h>

namespace tessera::detail {

/// One pipeline: the segments and the mesh of each stage, and its rows of a batch. Its functions
/// number the meshes of all pipelines together.
struct Stages {
  int64_t count() const { return std::ssize(placement); }
  size_t mesh_of(int64_t stage) const { return first_mesh + placement[stage]; }
  bool has(size_t mesh) const { return mesh >= first_mesh && mesh < first_mesh + meshes; }
  /// The other meshes that run a stage next to one of `mesh`.
  std::set<size_t> neighbours_of(size_t mesh) const;
  /// This pipeline's micro-batches, when the whole batch has `rows` rows. None is empty.
  std::vector<BatchPart> micro_batches_of(int64_t rows) const;
  /// Calls `scheduler` for a step, and throws unless its schedule is one for these stages.
  Schedule schedule_for(const Scheduler& scheduler, int64_t micro_batches, bool trains) const;

  /// The first segment of each stage, and then the number of segments.
  std::vector<size_t> starts;
  /// The mesh of each stage, counted from `first_mesh`.
  std::vector<int64_t> placement;
  size_t first_mesh;
  int64_t meshes;
  int64_t most_micro_batches;
  /// This pipeline's share of the batch, as a range out of `all_shares`.
  Interval share;
  int64_t all_shares;
};

/// The stages of each layout. Throws if the chain cannot be split as a layout asks.
std::vector<Stages> place_stages(const Chain& chain, const PipelineLayouts& layouts,
                                 const Scheduler& scheduler);
/// For each segment, the meshes that run it.
std::vector<std::set<size_t>> meshes_of_segments(const std::vector<Stages>& pipelines);

}  // namespace tessera::detail
