#pragma once

#include <functional>

#include <tessera/pipeline/activations.h>
#include <tessera/runtime/support/tensors.h>

namespace tessera::detail {

/// Some rows of a batch, during one forward pass of one stage. A field is sliced when it is first
/// read, so a stage pays only for the fields that it uses.
class MicroBatch {
 public:
  /// Takes a whole field to the micro-batch's rows, on the stage's mesh.
  using Cut = std::function<at::Tensor(const at::Tensor&)>;

  /// Without `cut`, it is the whole batch, outside a pipeline.
  MicroBatch(Batch whole, int64_t whole_rows, Cut cut)
      : whole_(std::move(whole)), whole_rows_(whole_rows), cut_(std::move(cut)) {}

  const Batch& whole() const { return whole_; }
  int64_t whole_rows() const { return whole_rows_; }
  bool is_in_pipeline() const { return cut_ != nullptr; }

  /// Undefined if the batch has no such field.
  at::Tensor field(const std::string& name);
  Batch all_fields();

  /// The terms that the pass has added to the loss.
  Tensors losses;

 private:
  Batch whole_;
  int64_t whole_rows_;
  Cut cut_;
  Batch read_;
};

/// For errors: "[4, 6]", or "(undefined)".
std::string shape_of(const at::Tensor& tensor);
/// For errors: "inputs [4, 6], targets [4]".
std::string describe_fields(const Batch& batch);

}  // namespace tessera::detail
