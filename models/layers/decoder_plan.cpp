#include <tessera/models/plans.h>
#include <tessera/plans/recompute.h>
#include <tessera/plans/styles.h>

namespace tessera::models {
namespace {

/// Shards the gain of a norm that spans all heads, as the heads are.
class HeadGainsParallel final : public ParallelStyle {
 public:
  explicit HeadGainsParallel(ShardOptions heads) : placement_(0, heads) {}

  std::string describe() const override {
    return "HeadGainsParallel(" + to_string(placement_) + ")";
  }
  void apply(ModulePlan& plan) const override {
    plan.parameters.emplace_back(plan.module.named_parameters()["weight"], placement_);
  }

 private:
  Shard placement_;
};

}  // namespace

ParallelPlan decoder_plan(const DecoderParts& parts, int64_t degree, const PlanOptions& options) {
  const auto& config = parts.shape;
  const int64_t together = parts.heads_together;
  const Placement between = options.sequence_parallel ? Placement(Shard(1)) : Replicate();
  const auto gather = PrepareModuleInput({between}, {Replicate()})
                          .recompute_gather(options.recompute == RecomputeMode::Gather);
  // A fused weight cannot be sharded in one part and replicated in another.
  const bool shards_kv = parts.fuses_projections || config.kv_heads() / together >= degree;
  const int64_t group = shards_kv ? config.num_attention_heads / config.kv_heads() : 1;
  const ShardOptions keys{.unit = together * config.head_size(), .balanced = true};
  const ShardOptions queries{.unit = group * keys.unit, .balanced = true};

  ParallelPlan plan{
      {"model.embed_tokens", RowwiseParallel().output_layouts(between)},
      {"model.layers.*.self_attn", gather},
      {"model.layers.*.self_attn.o_proj",
       RowwiseParallel().shard_options(queries).output_layouts(between)},
      {"model.layers.*.mlp", gather},
      {"model.layers.*.mlp.down_proj", RowwiseParallel().output_layouts(between)},
      {"lm_head", gather},
      {"lm_head", ColwiseParallel()},
  };
  const std::string attention = "model.layers.*.self_attn.";
  if (parts.fuses_projections) {
    const ShardOptions fused{
        .blocks = 3, .unit = keys.unit, .balanced = true, .first_block = group};
    plan.emplace_back(attention + "qkv_proj", ColwiseParallel().shard_options(fused));
    plan.emplace_back("model.layers.*.mlp.gate_up_proj",
                      ColwiseParallel().shard_options({.blocks = 2}));
  } else {
    plan.emplace_back(attention + "q_proj", ColwiseParallel().shard_options(queries));
    if (shards_kv) {
      plan.emplace_back(attention + "[kv]_proj", ColwiseParallel().shard_options(keys));
    }
    plan.emplace_back("model.layers.*.mlp.gate_proj", ColwiseParallel());
    plan.emplace_back("model.layers.*.mlp.up_proj", ColwiseParallel());
  }
  if (parts.head_norm == HeadNorm::AllHeads) {
    plan.emplace_back(attention + "q_norm", HeadGainsParallel(queries));
    if (shards_kv) {
      plan.emplace_back(attention + "k_norm", HeadGainsParallel(keys));
    }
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

}  // namespace tessera::models
