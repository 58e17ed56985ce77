#pragma once

#include <functional>

#include <ATen/core/dispatch/Dispatcher.h>

// What an exported graph may call.
namespace tessera::detail::pt2 {

/// The op of a target such as "torch.ops.aten.add.Tensor". Nothing for a target of another kind.
/// Throws for an op that this LibTorch lacks, or that does more than compute on dense tensors.
std::optional<c10::OperatorHandle> find_tensor_op(const std::string& target);

/// One of Python's functions of numbers, with which a graph computes sizes.
struct NumberFunction {
  size_t arity = 0;
  std::function<c10::IValue(c10::ArrayRef<c10::IValue>)> run;
};

std::optional<NumberFunction> find_number_function(const std::string& target);

}  // namespace tessera::detail::pt2
