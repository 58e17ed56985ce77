#pragma once

#include <tessera/dtensor/tensor/state.h>

// A view that needed communication is a view of a copy. Ops pass their writes on to the original at
// once, but a write to the plain tensor that `to_local` gives runs none of our code. Such writes
// are collected when the original is next read.
namespace tessera::detail {

/// Notes that `part` has been handed out as the shard of `view`, whose owner is a copy.
void lend_copy(TensorState& view, const at::Tensor& part);

bool has_writes_to_collect(TensorState& root);
/// Passes such writes on to `root`, which may communicate.
void collect_writes(TensorState& root);

}  // namespace tessera::detail
