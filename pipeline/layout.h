#pragma once

#include <string>
#include <vector>

#include <tessera/dtensor/device_mesh.h>

namespace tessera {

/// One pipeline. Several may run side by side, each on its own ranks and rows of the batch.
///
///     PipelineLayout::split_at({"blocks.4"}).on_meshes(2, {.tp = 4}).with_micro_batches(8)
struct PipelineLayout {
  /// A first stage, and one that begins at each of these segments. Each has one rank of its own.
  static PipelineLayout split_at(std::vector<std::string> segments);
  /// The whole model as one stage.
  static PipelineLayout unsplit(const ParallelDims& dims = {});

  // Each of these returns a changed copy.
  [[nodiscard]] PipelineLayout on_meshes(int64_t count, const ParallelDims& dims = {}) const;
  [[nodiscard]] PipelineLayout on_meshes(std::vector<ParallelDims> dims_of_each) const;
  [[nodiscard]] PipelineLayout on_ranks(std::vector<std::vector<int64_t>> ranks_of_each) const;
  [[nodiscard]] PipelineLayout with_batch_share(int64_t share) const;
  [[nodiscard]] PipelineLayout with_micro_batches(int64_t count) const;

  /// The degrees of each mesh that it passes through.
  std::vector<ParallelDims> meshes{ParallelDims{}};
  /// The segments at which the second and later stages begin. With more stages than meshes, the
  /// schedule says which mesh runs each. The built-in ones interleave them.
  std::vector<std::string> split_points;
  /// Its share of the rows of a batch, against those of the other pipelines.
  int64_t batch_share = 1;
  /// The number of micro-batches. A pipeline that gets fewer rows than this runs one for each row.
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
