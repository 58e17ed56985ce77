#pragma once

#include <tessera/dtensor/ops/aliases.h>
#include <tessera/plans/hooks.h>

namespace tessera::detail {

/// The axes on which a style has fixed the layout of this very distributed tensor's gradient.
AxisMask pinned_axes(const at::Tensor& tensor);
void set_pinned_axes(const at::Tensor& tensor, AxisMask axes);

/// Preserves aliasing during one call of a module whose styles redistribute its arguments and
/// results. Redistribution makes copies, but in one process a write to an argument or result
/// reaches every tensor that shares its memory, so such writes are passed on.
class MovedArguments {
 public:
  /// Runs a module's pre-hooks, and notes their moves.
  MovedArguments(const std::vector<ForwardHook>& hooks, Tensors& arguments);
  /// Copies what the module has written to its arguments back to the caller's tensors, and then
  /// runs `hooks` on the results.
  void finish(const std::vector<ForwardHook>& hooks, Tensors& results);

  /// Whether another tensor of the call shares the memory of `tensor`, so that a move must give a
  /// view. Outside a hook that cannot be known, and the answer is yes.
  static bool needs_view(const at::Tensor& tensor);
  /// Records that `moved` is a copy of the argument `original`, for `finish` to write back. Does
  /// nothing outside a pre-hook.
  static void note(const at::Tensor& original, const at::Tensor& moved);

  /// Set around an op that cannot tell a copy from a view, so that no move needs to give a view.
  static inline thread_local bool may_copy = false;

 private:
  void run(const std::vector<ForwardHook>& hooks, Tensors& values);

  static inline thread_local MovedArguments* in_hook = nullptr;
  /// The arguments as the caller gave them, before any hook.
  Tensors arguments_;
  bool has_returned_ = false;
  c10::SmallVector<Loan, 2> loans_;
};

}  // namespace tessera::detail
