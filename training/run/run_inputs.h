#pragma once

#include <tessera/models/hugging_face/model_folder.h>
#include <tessera/training/run/flags.h>

namespace tessera::detail {

/// All that a run reads besides its weights, opened and checked before any step.
struct RunInputs {
  explicit RunInputs(const TrainOptions& options);

  models::ModelConfig config;
  TokenData data;
  std::optional<TokenData> eval_data;
  /// For the export. They are read now, since the source may be gone by then.
  Companions companions;
  /// What the run is, whatever its files are named: "config", "weights", "data" and "eval-data".
  NamedTexts fingerprints;
};

/// Throws on every rank unless all have the same inputs, and the same flags for what they do
/// together.
void check_ranks_have_same_run(const World& world, const TrainOptions& options,
                               const RunInputs& inputs);

/// How many sequences of the held-out data are evaluated.
int64_t eval_sequences(const TokenData& data, const TrainOptions& options);
/// Those of them from `first` on that make one batch.
TokenBatch eval_batch(const TokenData& data, const TrainOptions& options, int64_t first);

}  // namespace tessera::detail
