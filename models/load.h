#pragma once

#include <tessera/models/plans.h>
#include <tessera/pipeline/pipeline.h>

namespace tessera::models {

/// A model with new weights.
LanguageModel build(const ModelConfig& config);

/// The model that `read_config(source)` describes, parallelized on `mesh`, with the weights of
/// `source` if that is a folder. No rank ever holds more than its part and one tensor.
LanguageModel load(const std::filesystem::path& source, const DeviceMesh& mesh,
                   const PlanOptions& options = {});

struct PipelinedModel {
  LanguageModel model;
  Pipeline pipeline;
};

/// The same in stages. A rank makes, or reads, only its own.
PipelinedModel load(const std::filesystem::path& source, const World& world,
                    const PipelineLayouts& layouts, const PlanOptions& plan = {},
                    const PipelineOptions& options = {});

}  // namespace tessera::models
