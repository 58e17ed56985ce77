#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace tessera::detail {

/// Runs a composite op, and keeps it from choosing cuDNN for distributed operands. cuDNN's
/// recurrent path reads the weights' memory, and its batch norm has no rule.
void decompose_without_cudnn(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace tessera::detail
