#pragma once

#include <memory>

#include <tessera/pipeline/chain.h>
#include <tessera/pipeline/layout.h>
#include <tessera/pipeline/schedule.h>

namespace tessera {

struct PipelineOptions {
  Scheduler schedule = one_f_one_b;
  /// Keep only a stage's input, and run the stage again just before its backward pass.
  bool recompute = false;
  /// Forward passes run under this Autocast.
  c10::ScalarType dtype = c10::kFloat;
};

/// A micro-batch's part of the loss. The parts are added, so for a mean over tokens divide each
/// one's sum by the count of the whole batch. That weighs unequal pipelines rightly too.
using LossFunction = std::function<at::Tensor(const at::Tensor& output, const at::Tensor& targets)>;
/// The same, from all tensors of the last segment and all fields of the micro-batch.
using BatchLossFunction =
    std::function<at::Tensor(const std::vector<at::Tensor>& outputs, const Batch& micro_batch)>;

/// Runs a model in stages, as one pipeline or as several of unequal shape. The loss and the
/// gradients are those of one process on the whole batch. Every rank must make each call.
class Pipeline {
 public:
  /// Build `model` under DeferredInit on `stage_mesh(world, layouts)`, and apply any plan and data
  /// parallelism on that mesh first. The parameters of other ranks' stages then never get memory.
  Pipeline(const World& world, const torch::nn::Module& model, Chain chain,
           const PipelineLayouts& layouts, const PipelineOptions& options = {});
  Pipeline(Pipeline&&) noexcept;
  Pipeline& operator=(Pipeline&&) noexcept;
  ~Pipeline();

  /// This rank's parameters and buffers under their names in the model, for optimizers and
  /// checkpoints. A weight that is tied across stages is in each, and stays equal. Its `train` and
  /// `eval` reach the model.
  torch::nn::Module& stage() const;
  const DeviceMesh& mesh() const;

  /// Adds the batch's gradients to the parameters', and returns its loss as a plain fp64 number.
  /// That includes what segments have added. Every rank passes the whole batch, as plain tensors.
  /// A trained tensor outside the model gets its whole gradient on the stages that use it.
  at::Tensor forward_backward(const Batch& batch, const BatchLossFunction& loss);
  /// The loss alone, with the model in its present mode.
  at::Tensor evaluate(const Batch& batch, const BatchLossFunction& loss);
  /// The last segment's tensors for the whole batch, as plain tensors with no graph, on every rank.
  /// Those of the micro-batches are joined along their first dim, which must be the rows.
  std::vector<at::Tensor> forward(const Batch& batch);

  /// For a batch of the fields "inputs" and "targets". `loss` gets the last segment's first tensor.
  at::Tensor forward_backward(const at::Tensor& inputs, const at::Tensor& targets,
                              const LossFunction& loss);
  at::Tensor evaluate(const at::Tensor& inputs, const at::Tensor& targets,
                      const LossFunction& loss);

  /// Whether this mesh is the first of those that hold `parameter`, for sums that count it once.
  bool is_first_holder(const at::Tensor& parameter) const;
  /// On rank 0, the whole parameter or buffer of this name. Elsewhere it is undefined.
  at::Tensor gather(const std::string& name);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tessera
