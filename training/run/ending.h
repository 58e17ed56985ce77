#pragma once

#include <tessera/training/train_options.h>

namespace tessera::detail {

/// Where the work of a run that has failed is left.
struct Ending {
  int64_t step = 0;
  /// Zero if no step is saved.
  int64_t saved_step = 0;
  /// The folder that has `saved_step`.
  std::filesystem::path checkpoints;
  bool is_exported = false;
  bool has_diverged = false;
};

/// The sentences that follow the cause of the failure: what is kept, and how to go on.
std::string describe_ending(const Ending& ending, const TrainOptions& options);

}  // namespace tessera::detail
