#pragma once

#include <tessera/plans/hooks.h>

namespace tessera::detail {

/// The arguments of one call that styles have replaced by moved ones. In one process, a module's
/// write to an argument reaches its caller, so here it is passed on.
class MovedArguments {
 public:
  /// Runs a module's pre-hooks, and notes their moves.
  MovedArguments(const std::vector<ForwardHook>& hooks, Tensors& arguments);

  /// Does nothing outside a pre-hook.
  static void note(const at::Tensor& original, const at::Tensor& moved);
  void pass_on_writes() const;

 private:
  struct Entry {
    at::Tensor original;
    at::Tensor moved;
    uint64_t writes;
    const void* history;
  };

  static inline thread_local MovedArguments* noting = nullptr;
  c10::SmallVector<Entry, 2> entries_;
};

}  // namespace tessera::detail
