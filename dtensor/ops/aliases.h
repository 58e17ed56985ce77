#pragma once

#include <tessera/dtensor/ops/differentiable.h>

// In one process, a change of layout would return the tensor itself. To match that, these functions
// return views: a write to either tensor reaches the other, and the gradient follows that write.
namespace tessera::detail {

/// `relayout`, as a view. It keeps `tensor` alive.
at::Tensor moved_view(const at::Tensor& tensor, const SpecPtr& target, AxisMask pinned,
                      std::string_view operation);
/// The same, for a result that `relayout` has given already.
at::Tensor as_moved_view(const at::Tensor& tensor, const at::Tensor& moved, AxisMask pinned,
                         std::string_view operation);

/// `unwrap_shard`, as a view that the program may write to.
at::Tensor local_view(const at::Tensor& tensor, const SpecPtr& gradient);
/// `wrap_shard`, as a view if it shares the shard's memory.
at::Tensor global_view(const at::Tensor& shard, const SpecPtr& spec);

/// A result of `relayout` that is lent to a function for one call, and then no longer tied to its
/// original. That keeps no memory alive, where a view would.
struct Loan {
  Loan(at::Tensor original, at::Tensor moved);

  bool shares_memory() const;
  /// Whether `moved` has been written since the loan began, by an op or through `local_view`.
  bool was_written() const;
  /// Gives the original the history of what the function wrote, and the values too if `is_written`.
  void pass_on(bool is_written) const;

  at::Tensor original;
  at::Tensor moved;
  uint64_t changes;
  const void* history;
};

}  // namespace tessera::detail
