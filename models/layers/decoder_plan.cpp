#include <tessera/models/plans.h>
#include <tessera/plans/recompute.h>
#include <tessera/plans/styles.h>
#include <tessera/runtime/support/error.h>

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

constexpr std::string_view kAttention = "model.layers.*.self_attn";

std::string in_attention(std::string_view name) {
  return fmt::format("{}.{}", kAttention, name);
}

/// The parts of a plan. `between` is the placement between sublayers, and `gather` ends it.
struct PlanWriter {
  void add_attention(int64_t degree) {
    const auto& config = parts.shape;
    const int64_t together = parts.heads_together;
    // A fused weight cannot be sharded in one part and replicated in another.
    const bool shards_kv = parts.fuses_projections || config.kv_heads() / together >= degree;
    const int64_t group = shards_kv ? config.num_attention_heads / config.kv_heads() : 1;
    const ShardOptions keys{.unit = together * config.head_size(), .balanced = true};
    const ShardOptions queries{.unit = group * keys.unit, .balanced = true};
    plan.emplace_back(std::string(kAttention), gather);
    plan.emplace_back(in_attention("o_proj"),
                      RowwiseParallel().shard_options(queries).output_layouts(between));
    if (parts.fuses_projections) {
      const ShardOptions fused{
          .blocks = 3, .unit = keys.unit, .balanced = true, .first_block = group};
      plan.emplace_back(in_attention("qkv_proj"), ColwiseParallel().shard_options(fused));
    } else {
      plan.emplace_back(in_attention("q_proj"), ColwiseParallel().shard_options(queries));
      if (shards_kv) {
        plan.emplace_back(in_attention("[kv]_proj"), ColwiseParallel().shard_options(keys));
      }
    }
    if (parts.head_norm == HeadNorm::AllHeads) {
      plan.emplace_back(in_attention("q_norm"), HeadGainsParallel(queries));
      if (shards_kv) {
        plan.emplace_back(in_attention("k_norm"), HeadGainsParallel(keys));
      }
    }
  }

  /// The latents are made on each rank's own tokens, and they are gathered in place of the input.
  void add_latent_attention(const LatentSizes& sizes) {
    const auto heads = [](int64_t size) { return ShardOptions{.unit = size, .balanced = true}; };
    plan.emplace_back(
        in_attention(sizes.query_rank ? "q_b_proj" : "q_proj"),
        ColwiseParallel().shard_options(heads(sizes.plain_size + parts.shape.head_size())));
    plan.emplace_back(in_attention("kv_b_proj"),
                      ColwiseParallel().shard_options(heads(sizes.plain_size + sizes.value_size)));
    plan.emplace_back(in_attention("shared_key"), PrepareModuleInput({between}, {Replicate()}));
    plan.emplace_back(
        in_attention("o_proj"),
        RowwiseParallel().shard_options(heads(sizes.value_size)).output_layouts(between));
  }

  void add_mlp(const std::string& name, bool is_fused) {
    plan.emplace_back(name, gather);
    plan.emplace_back(name + ".down_proj", RowwiseParallel().output_layouts(between));
    if (is_fused) {
      plan.emplace_back(name + ".gate_up_proj", ColwiseParallel().shard_options({.blocks = 2}));
    } else {
      plan.emplace_back(name + ".gate_proj", ColwiseParallel());
      plan.emplace_back(name + ".up_proj", ColwiseParallel());
    }
  }

  /// Routed experts are left to `parallelize`, since their plan depends on the other axes.
  void add_mlps() {
    if (parts.mixture_layers.empty()) {
      add_mlp("model.layers.*.mlp", parts.fuses_projections);
      return;
    }
    for (int64_t layer = 0; layer < parts.shape.num_hidden_layers; ++layer) {
      if (!parts.mixture_layers.contains(layer)) {
        add_mlp(fmt::format("model.layers.{}.mlp", layer), parts.fuses_projections);
      }
    }
    if (parts.mixture.shared_width > 0) {
      add_mlp("model.layers.*.mlp.shared_experts", /*is_fused=*/false);
    }
  }

  const DecoderParts& parts;
  Placement between;
  PrepareModuleInput gather;
  ParallelPlan plan;
};

}  // namespace

ParallelPlan decoder_plan(const DecoderParts& parts, int64_t degree, const PlanOptions& options) {
  const Placement between = options.sequence_parallel ? Placement(Shard(1)) : Replicate();
  const auto gather = PrepareModuleInput({between}, {Replicate()})
                          .recompute_gather(options.recompute == RecomputeMode::Gather);
  PlanWriter writer{parts,
                    between,
                    gather,
                    {{"model.embed_tokens", RowwiseParallel().output_layouts(between)},
                     {"lm_head", gather},
                     {"lm_head", ColwiseParallel()}}};
  if (parts.latent) {
    writer.add_latent_attention(*parts.latent);
  } else {
    writer.add_attention(degree);
  }
  writer.add_mlps();
  auto& plan = writer.plan;
  if (options.recompute == RecomputeMode::Gather) {
    plan.emplace_back(std::string(kAttention), Recompute());
    plan.emplace_back("model.layers.*.mlp", Recompute());
  }
  if (options.sequence_parallel) {
    plan.emplace_back("model.layers.*.*_layernorm", SequenceParallel());
    plan.emplace_back("model.norm", SequenceParallel());
  }
  return plan;
}

}  // namespace tessera::models
