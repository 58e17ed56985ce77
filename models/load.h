#pragma once

#include <tessera/models/plans.h>
#include <tessera/pipeline/pipeline.h>
#include <tessera/plans/lora.h>

namespace tessera::models {

/// A model with new weights.
LanguageModel build(const ModelConfig& config);

/// Which parameters of a loaded model are trained. By default all are.
struct TuningOptions {
  /// Adds new LoRA adapters, and trains those in place of the model's own weights.
  std::optional<LoraOptions> lora;
  /// The layers that get them, as `add_lora` takes names. By default, each Linear of the blocks.
  std::vector<std::string> lora_targets;
  /// A PEFT folder, whose adapters are used in place of new ones.
  std::filesystem::path adapter;
  /// The parameters to freeze, as patterns for `freeze`.
  std::vector<std::string> frozen;
  /// A frozen matrix that the folder stores in bf16 stays so. The model then needs a bf16 Autocast.
  bool keeps_frozen_bf16 = false;
};

/// The model that `read_config(source)` describes, parallelized on `mesh`, with the weights of
/// `source` if that is a folder. No rank ever holds more than its part and one tensor.
LanguageModel load(const std::filesystem::path& source, const DeviceMesh& mesh,
                   const PlanOptions& options = {}, const TuningOptions& tuning = {});

struct PipelinedModel {
  LanguageModel model;
  Pipeline pipeline;
};

/// The same for a pipeline. A rank initializes, or reads, only the weights of its own stages.
PipelinedModel load(const std::filesystem::path& source, const World& world,
                    const PipelineLayouts& layouts, const PlanOptions& plan = {},
                    const PipelineOptions& options = {}, const TuningOptions& tuning = {});

}  // namespace tessera::models
