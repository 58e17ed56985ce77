#pragma once

#include <tessera/dtensor/cross_entropy.h>
#include <tessera/runtime/comm/grid.h>

// Cross entropy on one rank's plain logits, [rows, its classes].
namespace tessera::detail {

/// This rank's share of the classes, and who has the rest.
struct Classes {
  int64_t total;
  Intervals held;
  const Grid::Line* line = nullptr;
};

/// Throws unless `targets` are integers of the leading shape of `values`, and the options are
/// valid.
void check_targets(const at::Tensor& values, const at::Tensor& targets,
                   const CrossEntropyOptions& options, std::string_view operation);

/// Plain targets in one dim, with -1 for those that are ignored. One out of range is an error.
at::Tensor flat_targets(const at::Tensor& targets, int64_t classes, int64_t ignore_index);

/// What the gradient needs to know of each row, besides its logits. All are [rows, 1].
struct RowSoftmax {
  /// Takes the flat targets. The ranks that share the classes exchange three numbers a row.
  static std::pair<at::Tensor, RowSoftmax> with_losses(const at::Tensor& logits,
                                                       const at::Tensor& targets,
                                                       const Classes& classes, double smoothing);

  /// `upstream` has the gradient of each row's loss.
  at::Tensor gradient(const at::Tensor& logits, const at::Tensor& upstream, int64_t classes,
                      double smoothing, bool may_overwrite = false) const;

  at::Tensor top;
  at::Tensor mass;
  /// The column of the target, or -1 if another rank has it.
  at::Tensor places;
  at::Tensor ignored;
};

}  // namespace tessera::detail
