#pragma once

#include <functional>

#include <torch/nn/module.h>

#include <tessera/runtime/support/tensors.h>

namespace tessera {

/// A module's `forward`, from its arguments to its results. Both have one entry for each position,
/// and an undefined tensor where the value is not a tensor.
using ForwardFunction = std::function<Tensors(Tensors)>;

/// Sees, and may replace, the arguments or the results of `forward`.
using ForwardHook = std::function<void(Tensors& values)>;

struct ForwardCall {
  /// Must be called exactly once.
  ForwardFunction run;
  /// Makes a function that can repeat the call later, on copies of the arguments that are not
  /// tensors as they are now.
  std::function<ForwardFunction()> retain;
};

/// Runs in place of `forward`, between the hooks.
using ForwardWrapper = std::function<Tensors(const ForwardCall& call, Tensors inputs)>;

/// Hooks run in the order of registration whenever the module is called through a Hooked holder.
/// A stock holder, or `module->forward(x)`, skips them. So if one has never run when the module's
/// parameters get gradients, that is an error.
void register_forward_pre_hook(torch::nn::Module& module, ForwardHook hook);
void register_forward_hook(torch::nn::Module& module, ForwardHook hook);
void register_forward_wrapper(torch::nn::Module& module, ForwardWrapper wrapper);

/// The names of the modules under `root` whose hooks have never run. After a forward pass, these
/// are where a plan's boundaries were skipped, which costs speed and never changes the result.
std::vector<std::string> skipped_hooks(const torch::nn::Module& root);

namespace detail {

struct ModuleHooks;

/// Null if the module has neither hooks nor a name.
std::shared_ptr<ModuleHooks> hooks_of(const torch::nn::Module& module);
Tensors run_hooked(ModuleHooks& hooks, const ForwardCall& call, Tensors inputs);

}  // namespace detail
}  // namespace tessera
