#pragma once

#include <tessera/plans/state_dict.h>

namespace tessera::detail {

class WeightCopies;

/// Work that the trainer leaves to the update, which reads every gradient and weight anyway.
struct StepExtras {
  /// If defined, a plain 0-dim tensor by which the gradients count. They may or may not be written.
  at::Tensor gradient_factor;
  WeightCopies* copies = nullptr;
};

}  // namespace tessera::detail

// These work on each rank's shards with no communication, and name their state, so that it can be
// saved on one mesh and loaded on another. LibTorch's own optimizers work too, but more slowly.
namespace tessera::optim {

/// Parameters with a rate or a decay of their own.
struct ParameterGroup {
  /// As `freeze` takes them: "bias", "*norm", "layers.[0-3]".
  std::vector<std::string> patterns;
  /// Their rate is this times the optimizer's `learning_rate`, so it follows any schedule.
  double lr_scale = 1;
  /// By default the optimizer's.
  std::optional<double> weight_decay;
};

class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// A parameter belongs to the last group that names it. A pattern that matches nothing is an
  /// error, except on a stage of a pipeline, which has only some parameters.
  void add_group(const ParameterGroup& group);

  /// Updates the parameters that have a gradient.
  void step();
  void step_with(const detail::StepExtras& extras);
  void zero_grad();
  /// The state tensors themselves, as "<parameter>.<kind>", laid out as their parameters are.
  /// Reading it changes no later step, and writing to it restores the optimizer. Frozen
  /// parameters have their entries too, which take no memory while they are all zeros.
  StateDict state_dict();

  double learning_rate;

 protected:
  struct Slot {
    std::string name;
    at::Tensor parameter;
    /// Made when first needed, since a plan may be applied after the optimizer is built.
    std::map<std::string, at::Tensor> state;
    /// During `update`, the gradient in the parameter's layout.
    at::Tensor gradient;
    double lr_scale = 1;
    double weight_decay = 0;
  };

  Optimizer(const torch::nn::Module& module, double learning_rate, double weight_decay = 0);

  double rate_of(const Slot& slot) const { return learning_rate * slot.lr_scale; }

  /// The kinds of state that a parameter has. "step" is a plain count, and the rest start as zeros.
  virtual std::vector<std::string> state_kinds(const Slot& slot) const = 0;
  virtual void update(const std::vector<Slot*>& slots) = 0;
  /// By default it scales the gradients, calls `update`, and writes no copy.
  virtual void update_with(const std::vector<Slot*>& slots, const detail::StepExtras& extras);

 private:
  void prepare(Slot& slot) const;
  void prepare_blank(Slot& slot) const;

  std::vector<Slot> slots_;
  double weight_decay_;
};

struct AdamOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double weight_decay = 0;
};

/// Adam in one fused kernel. Weight decay is added to the gradient.
class Adam : public Optimizer {
 public:
  explicit Adam(const torch::nn::Module& module, const AdamOptions& options = {})
      : Adam(module, options, /*decouples_decay=*/false) {}

 protected:
  Adam(const torch::nn::Module& module, const AdamOptions& options, bool decouples_decay);

 private:
  std::vector<std::string> state_kinds(const Slot& slot) const override;
  void update(const std::vector<Slot*>& slots) override;
  void update_with(const std::vector<Slot*>& slots, const detail::StepExtras& extras) override;

  AdamOptions options_;
  bool decouples_decay_;
};

/// The same, with weight decay applied to the parameter.
class AdamW final : public Adam {
 public:
  explicit AdamW(const torch::nn::Module& module, const AdamOptions& options = {})
      : Adam(module, options, /*decouples_decay=*/true) {}
};

struct SgdOptions {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
};

class SGD final : public Optimizer {
 public:
  explicit SGD(const torch::nn::Module& module, const SgdOptions& options = {});

 private:
  std::vector<std::string> state_kinds(const Slot& slot) const override;
  void update(const std::vector<Slot*>& slots) override;

  SgdOptions options_;
};

}  // namespace tessera::optim
