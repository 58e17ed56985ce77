#pragma once

#include <torch/csrc/autograd/function.h>

#include <tessera/dtensor/dispatch/op_entry.h>

// In the function that `local_map` runs, plain tensors are one rank's parts, and not replicated. An
// op that combines one with a distributed tensor, such as a parameter that the function captures,
// takes that tensor's whole value and gives a plain result.
namespace tessera::detail {

/// Set while that function runs on this thread.
inline thread_local bool is_in_local_code = false;

/// The id of the backward pass, while it runs a node that `mark_as_local_code` has marked. A pass
/// that throws leaves its id behind, which is harmless since no later pass has it.
inline thread_local std::optional<int> pass_in_local_code;

/// Makes ops behave the same way while `node`, which such a function has made, runs in backward.
void mark_as_local_code(torch::autograd::Node& node);

/// If local code combines plain and distributed tensors in this op, runs it and returns true.
bool run_as_local_code(const OpEntry& entry, Stack& stack);

}  // namespace tessera::detail
