#pragma once

#include <tessera/dtensor/dispatch/op_entry.h>

// These are defined in torch_hooks/, with all else that changes LibTorch. That folder is a layer
// above this one, since its kernels call the tensor API, so this header is the only way up to it.
namespace tessera::detail {

/// Makes LibTorch ready for distributed tensors. Only the first call does anything.
void install();

/// The entry by which our kernel runs `op`. That kernel is registered now, if it was not yet.
OpEntry& installed_entry(const c10::OperatorHandle& op);
/// All such entries, in the order of their ops' names.
std::vector<const OpEntry*> installed_entries();

}  // namespace tessera::detail
