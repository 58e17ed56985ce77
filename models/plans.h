#pragma once

#include <tessera/models/decoder.h>
#include <tessera/plans/parallelize.h>

namespace tessera::models {

enum class RecomputeMode : uint8_t {
  None,
  /// Under sequence parallelism, keep only sequence shards, and gather them again in backward.
  Gather,
  /// Keep only each block's input, and run the block again in backward.
  Block,
};

struct PlanOptions {
  bool sequence_parallel = true;
  RecomputeMode recompute = RecomputeMode::None;
  /// These two are passed on to FullyShardOptions.
  bool reshard_after_forward = true;
  bool offload = false;
};

/// Megatron's plan for `degree` ranks. Heads stay whole, and the logits are sharded by vocabulary.
/// Any sizes work. With fewer KV heads than ranks, K and V are replicated.
ParallelPlan decoder_plan(const DecoderParts& parts, int64_t degree,
                          const PlanOptions& options = {});

/// Applies the model's plan for tensor parallelism, then context and expert parallelism, and then
/// `fully_shard` by block, or `replicate` where `dp_shard` and `cp` are 1. `mesh` is as
/// `ParallelDims::build_mesh` makes it.
void parallelize(LanguageModelImpl& model, const DeviceMesh& mesh, const PlanOptions& options = {});

}  // namespace tessera::models
