#pragma once

#include <tessera/training/train_options.h>

namespace tessera {

/// Runs the whole job on this rank. Losses are the same on every mesh, and after any resumption.
/// If it stops early or an output fails, it saves what it can, and then throws on every rank.
void train(const World& world, const TrainOptions& options);

}  // namespace tessera
