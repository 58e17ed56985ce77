#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {

/// While it lives, this thread's ops on large CPU tensors allocate their results and compute
/// nothing. Unlike meta tensors, these take the CPU's kernels and autocast, and answer `item()`.
/// It needs a MemoryMeter, whose memory costs nothing until it is written.
class ShapesOnly {
 public:
  ShapesOnly();

 private:
  ScopedValue<bool> scope_;
  c10::impl::IncludeDispatchKeyGuard intercept_;
};

/// Runs an op that has no distributed operand. `keys` are those below ours.
void run_on_shapes(const OpEntry& entry, c10::DispatchKeySet keys, Stack& stack);

}  // namespace tessera::detail
