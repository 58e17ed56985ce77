#pragma once

#include <torch/nn/module.h>

// The internals of plans/ that models, optimizers and reports may use.
namespace tessera::detail {

struct NamedParameter {
  std::string name;
  at::Tensor tensor;
};

/// Each defined parameter under `root`, once, by its first name.
std::vector<NamedParameter> distinct_parameters(const torch::nn::Module& root);

/// Where all the ranks of a mesh are CPUs of one host, lets the replicas that `replicate` made
/// share the update of a large model: each gets the summed gradient of some rows, and Adam and SGD
/// update only those and all-gather them. That moves the bytes of an all-reduce, and divides the
/// optimizer's work and state. Every rank must call it, before the optimizer has any state.
void share_updates(const torch::nn::Module& root);

/// A dotted name with "*" for the indices in it.
std::string with_wildcards(const std::string& name);

/// A second name, besides the one it is registered under, by which plans can find a module.
void add_plan_alias(torch::nn::Module& module, std::string alias);

/// Whether a call through a holder would run more than `forward`. If not, a parent may do the
/// module's work as part of a fused op.
bool has_forward_hooks(const torch::nn::Module& module);

/// How a layer uses its weight, which says what ColwiseParallel and RowwiseParallel shard.
struct LayerForm {
  at::Tensor weight;
  at::Tensor bias;
  /// The weight's dim of output features: 0 or 1. The other is that of the inputs.
  int64_t output_dim = 0;
  /// Whether the inputs are indices of the weight's rows.
  bool is_table = false;
  int64_t groups = 1;
};

/// For a module that is none of LibTorch's layers, but may do the work of one.
class MayBeLayer {
 public:
  virtual ~MayBeLayer() = default;
  virtual std::optional<LayerForm> layer_form() const = 0;
};

}  // namespace tessera::detail
