#pragma once

#include <tessera/models/load.h>

namespace tessera::models {

/// Reads model.safetensors, or the files that model.safetensors.index.json lists, in any floating
/// dtype. Each rank reads only its part. Missing, surplus and misshapen tensors are named in an
/// error before the model changes.
void load_weights(LanguageModelImpl& model, const std::filesystem::path& folder);

/// Writes a folder that `transformers` loads. Rank 0 writes, holding one tensor at a time.
/// Tokenizer files, and config keys that we do not use, are carried over from `original`, which
/// must be another folder. The weights appear last, and a failure leaves an earlier export as it
/// was. Every rank must call it.
void export_model(const LanguageModelImpl& model, const World& world,
                  const std::filesystem::path& folder, const std::filesystem::path& original = {});
void export_model(PipelinedModel& pipelined, const std::filesystem::path& folder,
                  const std::filesystem::path& original = {});

}  // namespace tessera::models

namespace tessera::detail {

struct ExportPlan;
/// `export_model`, for a caller that has read the source's files ahead of time.
void write_export(models::PipelinedModel& pipelined, const ExportPlan& plan);

}  // namespace tessera::detail
