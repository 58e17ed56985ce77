#pragma once

#include <tessera/models/llama.h>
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
  /// As FullyShardOptions has them.
  bool reshard_after_forward = true;
  bool offload = false;
};

/// Megatron's plan for `degree` ranks. Heads stay whole, and the logits are sharded by vocabulary.
/// Any sizes work. With fewer KV heads than ranks, Llama's and Motif's K and V are replicated.
ParallelPlan llama_plan(const LlamaConfig& config, int64_t degree, const PlanOptions& options = {});
ParallelPlan motif_plan(const MotifConfig& config, int64_t degree, const PlanOptions& options = {});
ParallelPlan gpt2_plan(const Gpt2Config& config, const PlanOptions& options = {});

/// Applies the model's plan along "tp", and then data parallelism: `fully_shard` by block, or
/// `replicate` where "dp_shard" is 1. `mesh` is as `ParallelDims::build_mesh` makes it.
void parallelize(LanguageModelImpl& model, const DeviceMesh& mesh, const PlanOptions& options = {});

/// The same on a new mesh, which it returns.
DeviceMesh parallelize_motif(DecoderImpl& model, const World& world, const ParallelDims& dims,
                             const PlanOptions& options = {});

}  // namespace tessera::models
