#include <tessera/models/plans.h>
#include <tessera/plans/recompute.h>
#include <tessera/plans/styles.h>

namespace tessera::models {
namespace {

/// `together` consecutive heads must stay on one rank.
ParallelPlan decoder_plan(const LlamaConfig& config, int64_t together, int64_t degree,
                          const PlanOptions& options) {
  const Placement between = options.sequence_parallel ? Placement(Shard(1)) : Replicate();
  const auto gather = PrepareModuleInput({between}, {Replicate()})
                          .recompute_gather(options.recompute == RecomputeMode::Gather);
  const bool shards_kv = config.kv_heads() / together >= degree;
  const int64_t group = shards_kv ? config.num_attention_heads / config.kv_heads() : 1;
  const ShardOptions keys{.unit = together * config.head_size(), .balanced = true};
  const ShardOptions queries{.unit = group * keys.unit, .balanced = true};

  ParallelPlan plan{
      {"model.embed_tokens", RowwiseParallel().output_layouts(between)},
      {"model.layers.*.self_attn", gather},
      {"model.layers.*.self_attn.q_proj", ColwiseParallel().shard_options(queries)},
      {"model.layers.*.self_attn.o_proj",
       RowwiseParallel().shard_options(queries).output_layouts(between)},
      {"model.layers.*.mlp", gather},
      {"model.layers.*.mlp.gate_proj", ColwiseParallel()},
      {"model.layers.*.mlp.up_proj", ColwiseParallel()},
      {"model.layers.*.mlp.down_proj", RowwiseParallel().output_layouts(between)},
      {"lm_head", gather},
      {"lm_head", ColwiseParallel()},
  };
  if (shards_kv) {
    plan.emplace_back("model.layers.*.self_attn.[kv]_proj", ColwiseParallel().shard_options(keys));
  }
  if (options.recompute == RecomputeMode::Gather) {
    plan.emplace_back("model.layers.*.self_attn", Recompute());
    plan.emplace_back("model.layers.*.mlp", Recompute());
  }
  if (options.sequence_parallel) {
    plan.emplace_back("model.layers.*.*_layernorm", SequenceParallel());
    plan.emplace_back("model.norm", SequenceParallel());
  }
  return plan;
}

}  // namespace

ParallelPlan llama_plan(const LlamaConfig& config, int64_t degree, const PlanOptions& options) {
  return decoder_plan(config, /*together=*/1, degree, options);
}

ParallelPlan motif_plan(const MotifConfig& config, int64_t degree, const PlanOptions& options) {
  return decoder_plan(config, /*together=*/2, degree, options);
}

}  // namespace tessera::models
