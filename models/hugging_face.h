#pragma once

#include <tessera/models/load.h>

namespace tessera::models {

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
