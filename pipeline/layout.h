#pragma once

#include <string>
#include <vector>

#include <tessera/dtensor/device_mesh.h>

namespace tessera {

/// One pipeline. Several may run side by side, each on its own ranks and rows of the batch.
struct PipelineLayout {
  /// The degrees of each mesh that it passes through.
  std::vector<ParallelDims> meshes{ParallelDims{}};
  /// The segments at which the second and later stages begin. Stage s runs on mesh s % meshes, so
  /// twice as many stages as meshes make an interleaved pipeline.
  std::vector<std::string> split_points;
  /// Its share of the rows of a batch, against those of the other pipelines.
  int64_t batch_share = 1;
  /// It has fewer when it gets fewer rows than this.
  int64_t micro_batches = 1;
  /// The ranks of each mesh. By default they follow each other, pipeline after pipeline.
  std::vector<std::vector<int64_t>> ranks;
};

using PipelineLayouts = std::vector<PipelineLayout>;

/// This rank's mesh, on which to build and parallelize the model, with the axes of ParallelDims.
/// It refuses layouts that cannot work, before there is any weight.
DeviceMesh stage_mesh(const World& world, const PipelineLayouts& layouts);

namespace detail {

/// The ranks of each mesh, pipeline after pipeline. Throws if the layouts cannot work.
std::vector<std::vector<int64_t>> place_ranks(const PipelineLayouts& layouts);
/// The meshes, in the same order.
std::vector<DeviceMesh> all_meshes(const World& world, const PipelineLayouts& layouts);

}  // namespace detail
}  // namespace tessera
