#pragma once

#include <tessera/models/config.h>
#include <tessera/pipeline/layout.h>
#include <tessera/pipeline/schedule.h>

namespace tessera {

enum class ScheduleKind : uint8_t { GPipe, OneFOneB, Interleaved };

/// The pipeline flags of `tessera train`. Each list has an entry for each pipeline, or is empty.
struct StageOptions {
  int64_t pp = 1;
  ScheduleKind schedule = ScheduleKind::OneFOneB;
  /// The stages of each rank under the interleaved schedule.
  int64_t virtual_stages = 2;
  bool recompute_output = false;
  /// The tensor-parallel degree of each stage.
  std::vector<std::vector<int64_t>> tp;
  /// The blocks of each stage. By default they are dealt evenly.
  std::vector<std::vector<int64_t>> blocks;
  std::vector<std::vector<std::vector<int64_t>>> ranks;
  /// Sequences a step. By default they are dealt evenly.
  std::vector<int64_t> batches;
  std::vector<int64_t> micro_batches;
};

struct TrainOptions;

namespace detail {

/// Throws, with the fix, unless the flags make layouts that can work.
PipelineLayouts lay_out(const TrainOptions& options, const models::ModelConfig& config);
Scheduler scheduler_of(const StageOptions& stages);
int64_t count_ranks(const TrainOptions& options);
/// `total` in `parts` numbers that differ by one at most, the larger ones first.
std::vector<int64_t> deal_evenly(int64_t total, int64_t parts);

}  // namespace detail
}  // namespace tessera
