#include <tessera/dtensor/deferred_init.h>
#include <tessera/models/family.h>
#include <tessera/models/hugging_face.h>
#include <tessera/models/hugging_face/peft.h>
#include <tessera/models/hugging_face/stored_weights.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/random.h>
#include <tessera/runtime/support/error.h>

namespace tessera::models {
namespace {

/// A dry run reads no weights, so it needs only the folder's config.
bool reads_weights(const std::filesystem::path& source, const World& world) {
  return detail::has_weights(source) && !detail::is_dry_run(world);
}

void choose_trained_parameters(LanguageModelImpl& model, const TuningOptions& tuning) {
  TESSERA_CHECK(!tuning.lora || tuning.adapter.empty(),
                "the adapters of {} have a rank and layers of their own. Ask for those or for new "
                "ones, and not for both.",
                tuning.adapter.string());
  if (tuning.lora) {
    const auto blocks = std::vector{model.config().outline().blocks_name};
    add_lora(model, tuning.lora_targets.empty() ? blocks : tuning.lora_targets, *tuning.lora);
  } else if (!tuning.adapter.empty()) {
    detail::PeftFolder(tuning.adapter).add_adapters(model);
  }
  freeze(model, tuning.frozen);
}

void narrow_frozen_matrices(LanguageModelImpl& model, const std::filesystem::path& folder) {
  const detail::StoredWeights stored(model, folder);
  for (const auto& parameter : model.named_parameters()) {
    const auto found =
        stored.tensors.find(stored.parts_of(parameter.key(), parameter->sizes().vec())[0].name);
    if (!parameter->requires_grad() && parameter->dim() >= 2 && found != stored.tensors.end() &&
        found->second.dtype == at::kBFloat16) {
      parameter->set_data(at::empty(parameter->sizes(), at::kBFloat16).zero_());
    }
  }
}

LanguageModel build_on(const DeviceMesh& mesh, const std::filesystem::path& source,
                       const PlanOptions& options, const TuningOptions& tuning) {
  auto model = [&, config = read_config(source)] {
    const DeferredInit deferred(mesh);
    auto built = build(config);
    choose_trained_parameters(*built, tuning);
    if (tuning.keeps_frozen_bf16 && reads_weights(source, mesh.world())) {
      narrow_frozen_matrices(*built, source);
    }
    return built;
  }();
  parallelize(*model, mesh, options);
  return model;
}

void load_any_weights(LanguageModelImpl& model, const std::filesystem::path& source,
                      const World& world, const TuningOptions& tuning) {
  if (reads_weights(source, world)) {
    load_weights(model, source);
  }
  if (!tuning.adapter.empty() && !detail::is_dry_run(world)) {
    const detail::PeftFolder folder(tuning.adapter);
    folder.check_base_weights(model, source);
    folder.load_adapters(model);
  }
}

}  // namespace

LanguageModel build(const ModelConfig& config) {
  using detail::KnownFamily;
  return KnownFamily::of(config).build(KnownFamily::values_of(config));
}

PipelinedModel load(const std::filesystem::path& source, const World& world,
                    const PipelineLayouts& layouts, const PlanOptions& plan,
                    const PipelineOptions& options, const TuningOptions& tuning) {
  auto model = build_on(stage_mesh(world, layouts), source, plan, tuning);
  Pipeline pipeline(world, *model, model->chain(), layouts, options);
  load_any_weights(*model, source, world, tuning);
  return {model, std::move(pipeline)};
}

LanguageModel load(const std::filesystem::path& source, const DeviceMesh& mesh,
                   const PlanOptions& options, const TuningOptions& tuning) {
  auto model = build_on(mesh, source, options, tuning);
  load_any_weights(*model, source, mesh.world(), tuning);
  return model;
}

}  // namespace tessera::models
