#pragma once

#include <tessera/models/load.h>

namespace tessera::models {

/// Reads model.safetensors, or the files that model.safetensors.index.json lists, in any floating
/// dtype. Each rank reads only its part. Missing, surplus and misshapen tensors are named in an
/// error before the model changes. Adapters stay as they are.
void load_weights(LanguageModelImpl& model, const std::filesystem::path& folder);

struct ExportOptions {
  /// The dtype of the stored weights. By default it is the wider of a tensor's own and fp32. A
  /// value that would overflow is an error.
  std::optional<c10::ScalarType> dtype;
  /// Weights above this many bytes are split into several files, with an index.
  int64_t largest_file = 5'000'000'000;
};

/// Writes a folder that `transformers` loads, with any adapters merged into their layers. Rank 0
/// writes, holding one tensor at a time. Tokenizer files, and config keys that we do not use, are
/// carried over from `original`, which must be another folder. The weights appear last, and a
/// failure leaves an earlier export as it was. Every rank must call it.
void export_model(const LanguageModelImpl& model, const World& world,
                  const std::filesystem::path& folder, const std::filesystem::path& original = {},
                  const ExportOptions& options = {});
void export_model(PipelinedModel& pipelined, const std::filesystem::path& folder,
                  const std::filesystem::path& original = {}, const ExportOptions& options = {});

/// Writes the model's adapters alone, in the same way, as a folder that PEFT loads onto `original`.
void export_adapter(const LanguageModelImpl& model, const World& world,
                    const std::filesystem::path& folder,
                    const std::filesystem::path& original = {});
void export_adapter(PipelinedModel& pipelined, const std::filesystem::path& folder,
                    const std::filesystem::path& original = {});

}  // namespace tessera::models

namespace tessera::detail {

struct ExportTarget;
/// `export_model` or `export_adapter`, for a caller that has read the source's files ahead of time.
void write_export(models::PipelinedModel& pipelined, const ExportTarget& target,
                  const models::ExportOptions& options);

}  // namespace tessera::detail
