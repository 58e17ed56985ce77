#pragma once

#include <tessera/pipeline/layout.h>
#include <tessera/pipeline/schedule.h>
#include <tessera/training/train_options.h>

// From the trainer's flags to pipelines.

namespace tessera::detail {

/// Throws, with the fix, unless the flags make layouts that can work.
PipelineLayouts lay_out(const TrainOptions& options, const models::ModelConfig& config);
Scheduler scheduler_of(const StageOptions& stages);
int64_t count_ranks(const TrainOptions& options);
/// `total` in `parts` numbers that differ by one at most, the larger ones first.
std::vector<int64_t> deal_evenly(int64_t total, int64_t parts);

}  // namespace tessera::detail
