#pragma once

#include <map>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_copy.h>

#include <tessera/runtime/support/tensors.h>

namespace tessera::detail {

/// Collects copies, so that a GPU can make many of them in one kernel. LibTorch does that only for
/// lists of dense tensors with equal strides and one pair of dtypes, so they are sorted into those.
class BatchedCopy {
 public:
  /// The shapes must be equal, and no target may overlap another tensor of the batch.
  void add(const at::Tensor& target, const at::Tensor& source) {
    if (target.numel() == 0) {
      return;
    }
    const bool is_dense = target.is_non_overlapping_and_dense() &&
                          ((target.is_contiguous() && source.is_contiguous()) ||
                           target.strides() == source.strides());
    if (target.is_cpu() || !is_dense || !has_list_kernel(target) || !has_list_kernel(source)) {
      target.copy_(source);
      return;
    }
    auto& [targets, sources] = lists_[{target.scalar_type(), source.scalar_type()}];
    targets.push_back(target);
    sources.push_back(source);
  }

  /// Makes the copies that are left.
  void finish() {
    for (const auto& [dtypes, lists] : std::exchange(lists_, {})) {
      at::_foreach_copy_(lists.first, lists.second);
    }
  }

 private:
  static bool has_list_kernel(const at::Tensor& tensor) {
    const auto dtype = tensor.scalar_type();
    return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf ||
           dtype == at::kDouble;
  }

  std::map<std::pair<at::ScalarType, at::ScalarType>, std::pair<Tensors, Tensors>> lists_;
};

}  // namespace tessera::detail
