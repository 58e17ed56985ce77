#pragma once

#include <tessera/training/run/run_inputs.h>

// What a checkpoint remembers of its run, and what may change when the run goes on.
namespace tessera::detail {

NamedTexts checkpoint_notes(const TrainOptions& options, const RunInputs& inputs);

/// The flags that the newest checkpoint in `folder` was saved with, for those that a command leaves
/// out. There are none if it cannot be read.
NamedTexts saved_flags(const std::filesystem::path& folder);

/// How a run differs from the one that saved a checkpoint.
struct Changes {
  /// The saved position means nothing in this data, or in this order of it.
  bool has_new_data = false;
  /// A sentence for each.
  std::vector<std::string> notes;
};

/// Throws if the run cannot go on from the checkpoint of `step` that has these notes.
Changes changes_since(int64_t step, const NamedTexts& notes, const TrainOptions& options,
                      const RunInputs& inputs);

}  // namespace tessera::detail
