#pragma once

#include <tessera/dtensor/extension.h>
#include <tessera/models/hugging_face.h>
#include <tessera/training/gradients.h>
#include <tessera/training/optimizers.h>
#include <tessera/training/token_data.h>
#include <tessera/training/trainer.h>

namespace tessera::detail {

/// The model and the optimizer that a run's options describe, and the arithmetic of a step.
/// A run without stages is a pipeline of one.
class Learner {
 public:
  struct Gradient {
    double loss;
    /// Before clipping.
    double norm;
  };

  /// How the routers of a model with experts have spread a step's tokens.
  struct Routing {
    /// The most and the fewest tokens of any expert of any layer, against an even share.
    double highest_load;
    double lowest_load;
    /// Before it is weighted. Nothing if its weight is 0.
    std::optional<double> balancing_loss;
  };

  Learner(const World& world, const TrainOptions& options);

  /// Leaves gradients, which `update` clips. In fp16 it tries again while a smaller loss scale may
  /// help.
  Gradient differentiate(const TokenBatch& batch, int64_t step);

  /// Of the last `differentiate`. Every rank must call it.
  std::optional<Routing> routing() const;

  void update(double learning_rate);
  /// The sum over the batch's targets, without dropout.
  double total_loss(const TokenBatch& batch);
  /// Changes nothing that a later step depends on.
  bool has_finite_loss(const TokenBatch& batch);
  /// This rank's part of all that a checkpoint needs.
  StateDict state();

  models::PipelinedModel pipelined;

 private:
  void clip_logits();

  const TrainOptions& options_;
  std::unique_ptr<optim::Optimizer> optimizer_;
  LossScaler scaler_;
  double balancing_weight_;
  /// See `LossRequest::routing_totals`.
  at::Tensor routing_totals_;
  at::Tensor clipping_factor_;
  std::optional<WeightCopies> weight_copies_;
  models::DecoderImpl* clipped_ = nullptr;
};

/// The model that the options describe, in its stages.
models::PipelinedModel load_model(const World& world, const TrainOptions& options);

int64_t count_targets(const TokenBatch& batch);

}  // namespace tessera::detail
