#include <tessera/dtensor/parallel_mesh.h>
#include <tessera/fsdp/fully_shard.h>
#include <tessera/models/exported/language_model.h>
#include <tessera/models/family.h>
#include <tessera/models/plans.h>
#include <tessera/plans/recompute.h>

namespace tessera::models {

void parallelize(LanguageModelImpl& model, const DeviceMesh& mesh, const PlanOptions& options) {
  if (auto* exported = dynamic_cast<detail::ExportedLanguageModel*>(&model)) {
    exported->parallelize(mesh, options);
    return;
  }
  using detail::KnownFamily;
  const auto& config = model.config();
  const ParallelMesh roles(mesh);
  const auto tp = roles.tensor();
  const auto dp = roles.weights();
  if (tp.size() > 1 || options.recompute == RecomputeMode::Gather) {
    parallelize_module(
        model, tp,
        KnownFamily::of(config).plan(KnownFamily::values_of(config), tp.size(), options));
  }
  if (options.recompute == RecomputeMode::Block) {
    for (const auto& layer : model.layers()) {
      parallelize_module(*layer, tp, {{"", Recompute()}});
    }
  }
  if (!roles.shards_weights() && !options.offload) {
    replicate(model, dp);
    return;
  }
  const FullyShardOptions sharding{.reshard_after_forward = options.reshard_after_forward,
                                   .offload = options.offload};
  // The embedding is a unit apart from the head, or each would be gathered whenever the other is.
  fully_shard(*model.named_modules()[model.chain()[0].modules[0]], dp, sharding);
  for (const auto& layer : model.layers()) {
    fully_shard(*layer, dp, sharding);
  }
  fully_shard(model, dp, sharding);
}

}  // namespace tessera::models
