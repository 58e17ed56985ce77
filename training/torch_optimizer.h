#pragma once

#include <torch/optim/optimizer.h>

#include <tessera/plans/state_dict.h>

namespace tessera::optim {

/// The state of LibTorch's Adam, AdamW, SGD, RMSprop or Adagrad, and each group's rate, for a
/// Checkpointer. Tensors are named "<parameter>.<kind>" by their names in `module`, and are laid
/// out as their parameters are, so any mesh loads them. Reading it changes no later step, and
/// writing to it restores the optimizer. It refers to the optimizer's own memory, and must not
/// outlive it.
StateDict state_dict(torch::optim::Optimizer& optimizer, const torch::nn::Module& module);

}  // namespace tessera::optim
