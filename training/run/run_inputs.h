#pragma once

#include <tessera/models/hugging_face/model_folder.h>
#include <tessera/training/run/flags.h>

namespace tessera::detail {

/// A checkpoint's note of how many sequences the run has used.
inline constexpr const char* kPositionNote = "position";

/// Fills in the options that depend on the model or the data: the default learning rate, a sequence
/// length that fits the longest example and the model, and the steps that `epochs` take.
TrainOptions completed(TrainOptions options);

/// `length`, or the model's number of positions if that is less.
int64_t within_positions(int64_t length, const Path& model);

struct OpenData {
  TokenData data;
  std::string fingerprint;
};

/// For evaluation: in the files' order, with no token left out, and checked from start to end.
OpenData open_whole(const DataFiles& files, const TrainOptions& options);

/// All that a run reads besides its weights, opened and checked before any step.
struct RunInputs {
  explicit RunInputs(const TrainOptions& options);

  models::ModelConfig config;
  TokenData data;
  std::optional<TokenData> eval_data;
  /// For the export. They are read now, since the source may be gone by then.
  Companions companions;
  /// Identifies the inputs by content, not by path. The keys are "config", "weights", "data" and
  /// "eval-data".
  NamedTexts fingerprints;

 private:
  RunInputs(const TrainOptions& options, OpenData training);
};

/// Throws on every rank unless all have the same inputs, and the same flags for what they do
/// together.
void check_ranks_have_same_run(const World& world, const TrainOptions& options,
                               const RunInputs& inputs);

/// How many sequences the step that starts at `position` takes. With `epochs`, the run's last step
/// may take fewer than a batch.
int64_t rows_at(int64_t position, const TokenData& data, const TrainOptions& options);

/// How many sequences of the held-out data are evaluated.
int64_t eval_sequences(const TokenData& data, const TrainOptions& options);
/// Those of them from `first` on that make one batch.
TokenBatch eval_batch(const TokenData& data, const TrainOptions& options, int64_t first);

}  // namespace tessera::detail
