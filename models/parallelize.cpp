#include <tessera/fsdp/fully_shard.h>
#include <tessera/models/plans.h>
#include <tessera/plans/recompute.h>

namespace tessera::models {
namespace {

ParallelPlan plan_for(const ModelConfig& config, int64_t degree, const PlanOptions& options) {
  if (const auto* llama = std::get_if<LlamaConfig>(&config)) {
    return llama_plan(*llama, degree, options);
  }
  if (const auto* motif = std::get_if<MotifConfig>(&config)) {
    return motif_plan(*motif, degree, options);
  }
  return gpt2_plan(std::get<Gpt2Config>(config), options);
}

}  // namespace

void parallelize(LanguageModelImpl& model, const DeviceMesh& mesh, const PlanOptions& options) {
  const auto tp = mesh["tp"];
  const auto dp = mesh[{"dp_replicate", "dp_shard"}];
  if (tp.size() > 1 || options.recompute == RecomputeMode::Gather) {
    parallelize_module(model, tp, plan_for(model.config(), tp.size(), options));
  }
  if (options.recompute == RecomputeMode::Block) {
    for (const auto& layer : model.layers()) {
      parallelize_module(*layer, tp, {{"", Recompute()}});
    }
  }
  if (dp.size("dp_shard") == 1 && !options.offload) {
    replicate(model, dp);
    return;
  }
  const FullyShardOptions sharding{.reshard_after_forward = options.reshard_after_forward,
                                   .offload = options.offload};
  // Apart from the head, or each of the two would be gathered whenever the other is needed.
  fully_shard(*model.named_modules()[model.chain()[0].modules[0]], dp, sharding);
  for (const auto& layer : model.layers()) {
    fully_shard(*layer, dp, sharding);
  }
  fully_shard(model, dp, sharding);
}

DeviceMesh parallelize_motif(DecoderImpl& model, const World& world, const ParallelDims& dims,
                             const PlanOptions& options) {
  auto mesh = dims.build_mesh(world);
  parallelize(model, mesh, options);
  return mesh;
}

}  // namespace tessera::models
