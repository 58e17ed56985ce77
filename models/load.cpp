#include <tessera/dtensor/deferred_init.h>
#include <tessera/models/gpt2.h>
#include <tessera/models/hugging_face.h>
#include <tessera/models/motif.h>
#include <tessera/runtime/comm/world_state.h>

namespace tessera::models {
namespace {

LanguageModel build_on(const DeviceMesh& mesh, const std::filesystem::path& source,
                       const PlanOptions& options) {
  auto model = [&, config = read_config(source)] {
    const DeferredInit deferred(mesh);
    return build(config);
  }();
  parallelize(*model, mesh, options);
  return model;
}

/// A dry run reads none, so it needs only the folder's config.
void load_any_weights(LanguageModelImpl& model, const std::filesystem::path& source,
                      const World& world) {
  if (detail::has_weights(source) && !detail::is_dry_run(world)) {
    load_weights(model, source);
  }
}

}  // namespace

LanguageModel build(const ModelConfig& config) {
  if (const auto* known = std::get_if<Gpt2Config>(&config)) {
    return gpt2(*known);
  }
  const auto* known = std::get_if<MotifConfig>(&config);
  return std::shared_ptr<LanguageModelImpl>(
      (known != nullptr ? motif(*known) : llama(std::get<LlamaConfig>(config))).ptr());
}

PipelinedModel load(const std::filesystem::path& source, const World& world,
                    const PipelineLayouts& layouts, const PlanOptions& plan,
                    const PipelineOptions& options) {
  auto model = build_on(stage_mesh(world, layouts), source, plan);
  Pipeline pipeline(world, *model, model->chain(), layouts, options);
  load_any_weights(*model, source, world);
  return {model, std::move(pipeline)};
}

LanguageModel load(const std::filesystem::path& source, const DeviceMesh& mesh,
                   const PlanOptions& options) {
  auto model = build_on(mesh, source, options);
  load_any_weights(*model, source, mesh.world());
  return model;
}

}  // namespace tessera::models
