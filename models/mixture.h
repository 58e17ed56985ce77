#pragma once

#include <tessera/dtensor/experts.h>
#include <tessera/plans/module.h>

namespace tessera::models {

class MlpImpl;

struct MixtureOptions {
  int64_t width = 0;
  /// The width inside each expert.
  int64_t inner_width = 0;
  int64_t experts = 8;
  int64_t experts_per_token = 2;
  /// As `transformers` names it.
  std::string activation = "silu";
  /// Whether a token's weights are rescaled to sum to 1. They are then multiplied by `scale`.
  bool rescales = true;
  double scale = 1;
  /// In training, the input is multiplied by uniform noise in 1 ± jitter.
  double jitter = 0;
  /// If positive, the inner width of one more expert, which every token passes.
  int64_t shared_width = 0;

  /// DeepSeek's routing. Scores are sigmoids and no softmax, and a stored bias is added to them for
  /// the choice alone. The experts form consecutive groups, each ranked by its best two, and a
  /// token chooses within the best `groups_per_token` of them.
  bool uses_sigmoids = false;
  int64_t groups = 1;
  int64_t groups_per_token = 1;
};

/// Throws an error that names the option, if a value cannot work.
void check_mixture_options(const MixtureOptions& options);

/// A mixture of experts, in place of an MLP. A router picks some experts for each token, and no
/// token is dropped. ExpertParallel spreads the experts over ranks.
class MixtureImpl : public torch::nn::Module {
 public:
  explicit MixtureImpl(MixtureOptions options);

  /// `input` is [batch, length, width], or [length, width] for one sequence.
  at::Tensor forward(const at::Tensor& input);

  const MixtureOptions options;
  /// "gate.weight": [experts, width].
  at::Tensor router;
  /// "experts.gate_up_proj" and "experts.down_proj".
  StackedExperts experts;

 private:
  at::Tensor choose(const at::Tensor& scores) const;

  at::Tensor choice_bias_;
  Hooked<MlpImpl> shared_experts_{nullptr};
};
TESSERA_MODULE(Mixture);

/// Records what the routers decide in this thread's forward passes, while it lives. A pass that is
/// repeated in backward is not recorded again.
class RoutingRecorder {
 public:
  struct Routing {
    /// [batch, length, experts]. They sum to 1 only if `is_normalized`.
    at::Tensor scores;
    /// [batch, length, k].
    at::Tensor choices;
    bool is_normalized;
  };

  RoutingRecorder();
  ~RoutingRecorder();
  RoutingRecorder(const RoutingRecorder&) = delete;
  RoutingRecorder& operator=(const RoutingRecorder&) = delete;

  /// One for each call of a Mixture.
  const std::vector<Routing>& routings() const { return routings_; }
  /// The mean of `balancing_losses` over those calls and their sequences. So it is the same on
  /// every mesh, and the micro-batches' values, weighted by their rows, add up to the batch's.
  at::Tensor balancing_loss(const at::Tensor& counted = {}) const;

 private:
  friend class MixtureImpl;

  std::vector<Routing> routings_;
  RoutingRecorder* outer_;
  int backward_pass_;
};

}  // namespace tessera::models
