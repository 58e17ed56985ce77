#pragma once

#include <tessera/training/token_data.h>
#include <tessera/training/train_options.h>

// What a run's options mean and must satisfy. Messages name them as flags.

namespace tessera::detail {

/// Throws for the mistakes that can be seen without starting any rank.
void check_options(const TrainOptions& options);
/// Throws on every rank unless all have the options that decide what they do together.
void check_same_flags(const World& world, const TrainOptions& options);
/// The flags that decide the numbers, by their names.
std::map<std::string, std::string> settings(const TrainOptions& options);

TokenData open_data(const std::filesystem::path& path, const TrainOptions& options,
                    int64_t vocab_size, bool shuffles);

}  // namespace tessera::detail
