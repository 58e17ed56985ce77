#pragma once

#include <tessera/training/train_options.h>

namespace tessera {

/// Runs the whole job on this rank. Losses are the same on every mesh, and after any resumption.
/// If it stops early or an output fails, it saves what it can, and then throws on every rank.
void train(const World& world, const TrainOptions& options);

struct Evaluation {
  /// The mean over the targets.
  double loss = 0;
  /// The count of targets.
  int64_t tokens = 0;
};

/// The loss over all of `options.data`. Every rank must call it.
Evaluation evaluate(const World& world, const TrainOptions& options);

}  // namespace tessera
