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

/// Reads model.safetensors, or the files that model.safetensors.index.json lists, in any floating
/// dtype. Each rank reads only its part. Missing, surplus and misshapen tensors are named in an
/// error before the model changes.
void load_weights(LanguageModelImpl& model, const std::filesystem::path& folder);

/// Writes a folder that `transformers` loads. Rank 0 writes, holding one tensor at a time.
/// Tokenizer files, and config keys that we do not use, are carried over from `original`. Every
/// rank must call it.
void export_model(const LanguageModelImpl& model, const World& world,
                  const std::filesystem::path& folder, const std::filesystem::path& original = {});
void export_model(PipelinedModel& pipelined, const std::filesystem::path& folder,
                  const std::filesystem::path& original = {});

}  // namespace tessera::models
