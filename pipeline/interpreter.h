#pragma once

#include <tessera/pipeline/captured_parameters.h>
#include <tessera/pipeline/mailbox.h>
#include <tessera/pipeline/micro_batch.h>
#include <tessera/pipeline/pipeline.h>
#include <tessera/pipeline/split_backward.h>
#include <tessera/pipeline/stages.h>
#include <tessera/pipeline/state_changes.h>
#include <tessera/plans/hooks.h>
#include <tessera/plans/recompute/module_snapshot.h>
#include <tessera/plans/recompute/value_sample.h>
#include <tessera/runtime/support/generators.h>

namespace tessera::detail {

/// The model, as this rank runs it.
struct StagedModel {
  Chain chain;
  /// This mesh's parameters and buffers.
  torch::nn::Module* module = nullptr;
  PipelineOptions options;
  /// Under FSDP gradients are reduced after each micro-batch, or ranks would hold them whole.
  bool reduces_each_pass = false;
};

struct StepRequest {
  const Batch& batch;
  int64_t rows;
  /// If this is null, the step returns the last segment's tensors.
  const BatchLossFunction* loss = nullptr;
  bool trains = false;
};

struct StepResult {
  /// This mesh's part of the loss.
  at::Tensor loss;
  /// The tensors of each micro-batch. Set only on the last stage, in a step without a loss.
  std::vector<Tensors> outputs;
  /// The fields of the batch that have got a gradient on any mesh.
  std::vector<std::string> fields_with_gradient;
};

/// For a dry run, in which no other stage answers: what each forward pass would be sent, by label.
using Rehearsal = std::map<int64_t, Parcels>;

/// Runs this mesh's actions of one step, on its pipeline's rows of a batch.
class Interpreter {
 public:
  Interpreter(const StagedModel& model, const Stages& stages, const Holdings& holdings,
              Mailbox& mailbox, const StepRequest& request);

  /// Runs all stages but the last on this rank, to learn what each would be sent in a dry run. It
  /// needs the parameters of those stages.
  Rehearsal rehearse();
  void run(const Rehearsal* rehearsed);
  /// Whether `run` got past the checks, which all ranks make alike.
  bool has_begun() const { return has_begun_; }
  /// Reconciles the step's side effects with the other meshes: the generator's state, writes to
  /// buffers, and the gradients of captured tensors.
  StepResult finish();

 private:
  using Action = Schedule::Action;

  /// What a stage's forward pass gives for a micro-batch.
  struct StagePass {
    Parcels outputs;
    /// The terms that its segments have added, and on the last stage the loss function's.
    Tensors losses;
  };

  /// A micro-batch on a stage, between its forward and its backward pass.
  struct Flight {
    Parcels inputs;
    StagePass pass;
    /// These are set if the forward pass is to be repeated.
    std::optional<GeneratorStates> generators;
    std::optional<ModuleSnapshot> module;
    std::vector<ValueSample> first_results;
  };

  /// A micro-batch on a stage, between the two halves of its backward pass.
  struct WeightHalf {
    SplitBackward backward;
    SavedStates states;
  };

  /// Where a backward pass starts, and with which gradients. That of a loss is undefined.
  struct Roots {
    Tensors tensors;
    Tensors seeds;
  };

  bool is_input(const at::Tensor& leaf) const;
  int64_t label_of(const Action& action) const;
  std::shared_ptr<MicroBatch> micro_batch_of(BatchPart rows) const;
  void in_stream_of(size_t segment, BatchPart rows, c10::function_ref<void()> compute);
  StagePass compute(const Action& action, const Parcels& received);
  void forward(const Action& action, const Rehearsal* rehearsed);
  void check_repeated_pass(const Flight& flight) const;
  Roots receive_roots(const Action& action, const StagePass& pass);
  /// All of it, or its input half.
  void backward(const Action& action);
  void finish_backward(const Action& action);

  const StagedModel& model_;
  const Stages& stages_;
  Mailbox& mailbox_;
  const StepRequest& request_;
  std::vector<BatchPart> micro_batches_;
  /// The step's random key. It is consumed only if a stage draws random values, so a model that
  /// draws none leaves the generator alone.
  uint64_t random_key_;
  bool has_drawn_ = false;
  StateChanges changes_;
  /// What the running stage was sent.
  const Parcels* received_ = nullptr;
  CapturedParameters captured_;
  std::map<std::pair<int64_t, int64_t>, Flight> flights_;
  std::map<std::pair<int64_t, int64_t>, WeightHalf> weight_halves_;
  StepResult result_;
  bool has_begun_ = false;
};

}  // namespace tessera::detail
