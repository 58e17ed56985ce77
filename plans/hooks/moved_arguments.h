#pragma once

#include <tessera/dtensor/ops/aliases.h>
#include <tessera/plans/hooks.h>

namespace tessera::detail {

/// The axes on which a style has fixed the layout of this very distributed tensor's gradient.
AxisMask pinned_axes(const at::Tensor& tensor);
void set_pinned_axes(const at::Tensor& tensor, AxisMask axes);

/// One call of a module whose styles move its arguments and results. In one process nothing moves,
/// so a write to any of them reaches every tensor that shares its memory. This keeps that so.
class MovedArguments {
 public:
  /// Runs a module's pre-hooks, and notes their moves.
  MovedArguments(const std::vector<ForwardHook>& hooks, Tensors& arguments);
  /// Passes on what the module has written, and then runs its hooks on the results.
  void finish(const std::vector<ForwardHook>& hooks, Tensors& results);

  /// Whether another tensor of the call shares the memory of `tensor`, so that a move must give a
  /// view. Outside a hook that cannot be known, and the answer is yes.
  static bool needs_view(const at::Tensor& tensor);
  /// For a move that gave no view. Does nothing outside a pre-hook.
  static void note(const at::Tensor& original, const at::Tensor& moved);

 private:
  void run(const std::vector<ForwardHook>& hooks, Tensors& values);

  static inline thread_local MovedArguments* in_hook = nullptr;
  /// As the caller gave them.
  Tensors arguments_;
  bool has_returned_ = false;
  c10::SmallVector<Loan, 2> loans_;
};

}  // namespace tessera::detail
