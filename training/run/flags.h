#pragma once

#include <array>
#include <map>

#include <tessera/training/train_options.h>

// What a run's options mean and must satisfy. Messages name them as flags.

namespace tessera::detail {

using NamedTexts = std::map<std::string, std::string>;

/// The flags that decide which rows the data has, and in what order.
inline constexpr std::array kOrderFlags{"seq", "seed", "no-shuffle"};

/// Throws for the mistakes that can be seen without starting any rank or reading any data.
void check_options(const TrainOptions& options);
/// The flags that decide the numbers, by their names, as the command line spells them.
NamedTexts settings(const TrainOptions& options);
/// The first few paths, for a message.
std::string name_files(const DataFiles& files);

/// How many tensors of its own size the optimizer keeps for a matrix.
int count_moments(OptimizerKind optimizer);
bool has_adapters(const TrainOptions& options);
/// The peak rate of a run that gives none.
double default_rate(const TrainOptions& options);

}  // namespace tessera::detail
