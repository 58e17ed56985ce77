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
/// Those, and the paths that decide them too but may differ by host.
std::map<std::string, std::string> checkpoint_notes(const TrainOptions& options);

TokenData open_data(const std::filesystem::path& path, const TrainOptions& options,
                    int64_t vocab_size, bool shuffles);
void for_each_eval_batch(const TokenData& data, const TrainOptions& options,
                         const std::function<void(const TokenBatch&)>& visit);

}  // namespace tessera::detail
