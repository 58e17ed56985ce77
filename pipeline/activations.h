#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace tessera {

namespace detail {
class MicroBatch;
}

/// Tensors by name. The first dim of each is the rows. An undefined field counts as missing.
using Batch = std::map<std::string, at::Tensor>;

/// What passes from segment to segment, for one micro-batch. Copies add to the same loss.
struct Activations {
  /// For running a chain without a pipeline: pass it to each segment in turn.
  explicit Activations(Batch batch);
  explicit Activations(std::shared_ptr<detail::MicroBatch> micro_batch);

  /// The micro-batch's rows of a field, to be read only. Every stage has all fields, so they are
  /// never sent. It is an error if the field is missing.
  at::Tensor field(const std::string& name) const;
  /// The same, but undefined if it is missing.
  at::Tensor optional_field(const std::string& name) const;
  /// The number of rows in the whole batch, over all pipelines. Divide by it to make a mean.
  int64_t whole_batch_rows() const;

  /// Adds a 0-dim term to the loss. As with the loss function, the terms of all micro-batches are
  /// summed, so pass this micro-batch's part alone.
  void add_loss(const at::Tensor& term);
  /// The sum of those terms, or undefined. It is an error in a pipeline, whose stages each see only
  /// their own.
  at::Tensor added_loss() const;

  /// The tensors for the next segment: any number, of any dtype. Some may be undefined, repeated,
  /// or never used again. The first segment gets the field "inputs" here, or nothing if there is
  /// none.
  std::vector<at::Tensor> tensors;

 private:
  friend class SegmentFunction;

  std::shared_ptr<detail::MicroBatch> micro_batch_;
  /// What a wrapping segment has passed in place of the field "inputs".
  at::Tensor inputs_;
};

}  // namespace tessera
