#pragma once

#include <tessera/training/train_options.h>

namespace tessera::detail {

/// Throws if the job cannot fit in the memory that this rank or its host may use. It counts only
/// what is sure to be needed, so a job that passes may still run out.
void check_fits_in_memory(const World& world, const TrainOptions& options,
                          const models::ModelConfig& config);

/// If `error` is an allocator's, throws it again in words that say which flags help.
void explain_if_out_of_memory(const std::exception& error, const TrainOptions& options,
                              const models::ModelConfig& config);

}  // namespace tessera::detail
