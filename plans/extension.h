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

/// A dotted name with "*" for the indices in it.
std::string with_wildcards(const std::string& name);

/// A second name, besides the one it is registered under, by which plans can find a module.
void add_plan_alias(torch::nn::Module& module, std::string alias);

/// Whether a call through a holder would run more than `forward`. If not, a parent may do the
/// module's work as part of a fused op.
bool has_forward_hooks(const torch::nn::Module& module);

}  // namespace tessera::detail
