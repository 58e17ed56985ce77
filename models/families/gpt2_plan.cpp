#include <tessera/models/plans.h>
#include <tessera/plans/recompute.h>
#include <tessera/plans/styles.h>

namespace tessera::models {

ParallelPlan gpt2_plan(const Gpt2Config& config, const PlanOptions& options) {
  const Placement between = options.sequence_parallel ? Placement(Shard(0)) : Replicate();
  const auto gather = PrepareModuleInput({between}, {Replicate()})
                          .recompute_gather(options.recompute == RecomputeMode::Gather);
  const ShardOptions heads{.unit = config.n_embd / config.n_head, .balanced = true};
  const ShardOptions fused{.blocks = 3, .unit = heads.unit, .balanced = true};

  ParallelPlan plan{
      // Words and positions are summed in one collective, at the first block.
      {"transformer.wte", RowwiseParallel().output_layouts(Partial())},
      {"transformer.h.0", PrepareModuleInput({Partial()}, {between})},
      {"transformer.h.*.attn", gather},
      {"transformer.h.*.attn.c_attn", ColwiseParallel().shard_options(fused)},
      {"transformer.h.*.attn.c_proj",
       RowwiseParallel().shard_options(heads).output_layouts(between)},
      {"transformer.h.*.mlp", gather},
      {"transformer.h.*.mlp.c_fc", ColwiseParallel()},
      {"transformer.h.*.mlp.c_proj", RowwiseParallel().output_layouts(between)},
      {"lm_head", gather},
      {"lm_head", ColwiseParallel()},
  };
  if (config.n_positions > 0) {
    plan.emplace_back("transformer.wpe", ColwiseParallel().output_layouts(Partial()));
  }
  if (options.recompute == RecomputeMode::Gather) {
    plan.emplace_back("transformer.h.*.attn", Recompute());
    plan.emplace_back("transformer.h.*.mlp", Recompute());
  }
  if (options.sequence_parallel) {
    plan.emplace_back("transformer.h.*.ln_?", SequenceParallel().sequence_dim(0));
    plan.emplace_back("transformer.ln_f", SequenceParallel().sequence_dim(0));
  }
  return plan;
}

}  // namespace tessera::models
