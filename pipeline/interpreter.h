#pragma once

#include <tessera/pipeline/captured_parameters.h>
#include <tessera/pipeline/mailbox.h>
#include <tessera/pipeline/pipeline.h>
#include <tessera/pipeline/state_changes.h>
#include <tessera/plans/hooks.h>
#include <tessera/plans/recompute/module_snapshot.h>
#include <tessera/plans/recompute/value_sample.h>
#include <tessera/runtime/support/generators.h>

namespace tessera::detail {

/// The pipeline that this rank is part of.
struct Stages {
  int64_t count() const { return std::ssize(starts) - 1; }
  size_t mesh_of(int64_t stage) const { return first_mesh + stage % meshes; }

  Chain chain;
  /// This mesh's parameters and buffers.
  torch::nn::Module* module = nullptr;
  /// The first segment of each stage, and then the number of segments.
  std::vector<size_t> starts;
  /// The place of its first mesh among those of all pipelines, and how many it has.
  size_t first_mesh = 0;
  int64_t meshes = 1;
  int64_t micro_batches = 1;
  PipelineOptions options;
  /// Under FSDP gradients are reduced after each micro-batch, or ranks would hold them whole.
  bool reduces_each_pass = false;
};

/// Runs this mesh's actions of one step, on some rows of a batch.
class Interpreter {
 public:
  Interpreter(const Stages& stages, const Holdings& holdings, Mailbox& mailbox, at::Tensor inputs,
              at::Tensor targets, BatchPart rows, const LossFunction& loss);

  /// For a dry run, in which no other stage answers: learns what each stage would be sent.
  /// It needs the parameters of all stages.
  Tensors rehearse();
  /// The sum of the losses, which is zero except on the last stage.
  at::Tensor run(bool trains, const Tensors& rehearsed);
  /// Whether `run` got past the checks, which all ranks make alike.
  bool has_begun() const { return has_begun_; }
  /// Settles with the other meshes what the step did besides the model's gradients: to random
  /// values, buffers and captured tensors. Returns whether the inputs, and whether the targets, got
  /// a gradient on any mesh.
  std::array<bool, 2> finish();

 private:
  using Action = Schedule::Action;

  /// A micro-batch on a stage, between its forward and its backward pass.
  struct Flight {
    Parcel input;
    at::Tensor output;
    /// These are set if the forward pass is to be repeated.
    std::optional<GeneratorStates> generators;
    std::optional<ModuleSnapshot> module;
    std::optional<ValueSample> first_output;
  };

  int64_t label_of(const Action& action) const;
  BatchPart rows_of(int64_t micro_batch) const;
  at::Tensor micro_batch_of(const at::Tensor& batch, int64_t micro_batch) const;
  at::Tensor in_stream_of(size_t segment, BatchPart rows, c10::function_ref<at::Tensor()> compute);
  at::Tensor compute(const Action& action, const at::Tensor& received);
  void forward(const Action& action, bool trains, const Tensors& rehearsed);
  void backward(const Action& action);

  const Stages& stages_;
  Mailbox& mailbox_;
  at::Tensor inputs_;
  at::Tensor targets_;
  BatchPart rows_;
  int64_t micro_batches_;
  const LossFunction& loss_;
  /// It is used up only if a stage draws, so a model that draws nothing leaves the generator alone.
  uint64_t random_key_;
  bool has_drawn_ = false;
  StateChanges changes_;
  /// What the running stage was sent.
  const void* received_ = nullptr;
  CapturedParameters captured_;
  std::map<std::pair<int64_t, int64_t>, Flight> flights_;
  at::Tensor total_;
  bool has_begun_ = false;
};

}  // namespace tessera::detail
