#pragma once

#include <functional>
#include <memory>

#include <torch/nn/module.h>

#include <tessera/runtime/recorder.h>
#include <tessera/runtime/world.h>

namespace tessera {

/// What one rank does in one training step.
struct Explanation {
  struct Parameter {
    std::string name;
    /// As `DistributedTensor::describe` gives it.
    std::string layout;
    int64_t local_bytes;
  };

  /// In bytes of tensors. The peak is not their sum: gradients grow as activations go.
  struct Memory {
    int64_t parameters = 0;
    int64_t gradients = 0;
    /// All else that stays from step to step, which is nearly all the optimizer's.
    int64_t optimizer = 0;
    /// What the forward pass holds when backward begins.
    int64_t activations = 0;
    int64_t peak = 0;
  };

  /// Entries that differ only in the numbers in their names share a line.
  std::string table() const;
  std::string json() const;

  std::vector<Parameter> parameters;
  std::vector<CollectiveRecord> collectives;
  /// As CollectiveRecorder has them.
  std::vector<std::string> fallbacks;
  std::vector<std::string> unplanned;
  Memory memory;
};

struct TrainingStep {
  /// The module whose parameters this rank holds.
  std::shared_ptr<torch::nn::Module> model;
  /// Forward, backward and the optimizer.
  std::function<void()> run;
};

using StepBuilder = std::function<TrainingStep(const World& world)>;

/// Plays one of `ranks` CPU ranks in this process, on shapes alone: no other rank, and no values
/// for large tensors, which read as zeros. `build` should make its model under DeferredInit.
/// The step runs twice, and the second is reported.
Explanation explain(int64_t ranks, const StepBuilder& build, int64_t rank = 0);

struct TrainOptions;
/// The same for the job of `train`, which needs no data for it.
Explanation explain(const TrainOptions& options, int64_t rank = 0);

namespace detail {

/// Runs the step on any world, a real one too.
Explanation observe(const World& world, const StepBuilder& build);
StepBuilder step_of(const TrainOptions& options);

}  // namespace detail
}  // namespace tessera
