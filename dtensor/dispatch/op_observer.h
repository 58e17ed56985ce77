#pragma once

#include <tessera/dtensor/dispatch/op_entry.h>

namespace tessera::detail {

/// Runs an op in our kernel's place: it must replace the arguments with the results.
using OpObserver = std::function<void(const OpEntry& entry, Stack& stack)>;

/// While this is set, it gets each op of this thread that reaches our kernel. A trace sets it, and
/// includes our dispatch key so that ops on plain tensors come too.
inline thread_local const OpObserver* op_observer = nullptr;

}  // namespace tessera::detail
