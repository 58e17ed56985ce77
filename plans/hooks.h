#pragma once

#include <functional>

#include <torch/nn/module.h>

namespace tessera {

using Tensors = std::vector<at::Tensor>;

/// A module's `forward`, from its arguments to its results. Both have one entry for each position,
/// and an undefined tensor where the value is not a tensor.
using Forward = std::function<Tensors(Tensors)>;

/// Sees, and may replace, the arguments or the results of `forward`.
using Hook = std::function<void(Tensors& values)>;

struct ForwardCall {
  /// Must be called exactly once.
  Forward run;
  /// Makes a function that can repeat the call later, on copies of the arguments that are not
  /// tensors as they are now.
  std::function<Forward()> retain;
};

/// Runs in place of `forward`, between the hooks.
using ForwardWrapper = std::function<Tensors(const ForwardCall& call, Tensors inputs)>;

/// Hooks run in the order of registration whenever the module is called through a Hooked holder.
/// A stock holder, or `module->forward(x)`, skips them.
void register_forward_pre_hook(torch::nn::Module& module, Hook hook);
void register_forward_hook(torch::nn::Module& module, Hook hook);
void register_forward_wrapper(torch::nn::Module& module, ForwardWrapper wrapper);

/// The names of the modules under `root` whose hooks have never run. After a forward pass, these
/// are where a plan's boundaries were skipped, which costs speed and never changes the result.
std::vector<std::string> skipped_hooks(const torch::nn::Module& root);

/// A second name, besides the one it is registered under, by which plans can find a module.
void add_plan_alias(torch::nn::Module& module, std::string alias);

namespace detail {

struct ModuleHooks;

/// Whether the innermost module that is running has never run before.
inline thread_local bool is_first_hooked_call = false;

/// Null if the module has neither hooks nor a name.
std::shared_ptr<ModuleHooks> hooks_of(const torch::nn::Module& module);
Tensors run_hooked(ModuleHooks& hooks, const ForwardCall& call, Tensors inputs);

/// Every module under `root` with its dotted name, `root` itself with "".
std::vector<std::pair<std::string, torch::nn::Module*>> modules_by_name(
    const torch::nn::Module& root, bool with_aliases = false);
/// A dotted name with "*" for the indices in it.
std::string with_wildcards(const std::string& name);
/// Gives the modules under `root` the names that records and errors show.
void name_modules(const torch::nn::Module& root);

}  // namespace detail
}  // namespace tessera
