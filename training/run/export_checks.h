#pragma once

#include <tessera/models/language_model.h>
#include <tessera/training/run/run_inputs.h>

// A .pt2 may not suit a run. These throw before the run has any work to lose, and do nothing for a
// model of a family. Every rank must call them.
namespace tessera::detail {

/// For a run that has taken `step` steps and used `position` sequences.
void check_export_trains(models::LanguageModelImpl& model, const TrainOptions& options,
                         const RunInputs& inputs, int64_t step, int64_t position);
void check_export_evaluates(models::LanguageModelImpl& model, const TrainOptions& options,
                            const TokenData& data);

}  // namespace tessera::detail
