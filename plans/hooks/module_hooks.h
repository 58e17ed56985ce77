#pragma once

#include <atomic>

#include <tessera/plans/hooks.h>

namespace tessera::detail {

/// A module's hooks and names, which are stored outside the module.
struct ModuleHooks {
  /// Tells this module from a later one at the same address.
  std::weak_ptr<const torch::nn::Module> module;
  std::string name;
  std::vector<std::string> aliases;
  std::vector<ForwardHook> before;
  std::vector<ForwardHook> after;
  std::vector<ForwardWrapper> wrappers;
  std::atomic<bool> has_run = false;
  /// Whether a hook of the program's own, which may change the result, is yet to run.
  std::atomic<bool> awaits_own_hook = false;
  /// The style of a wrapper that a plan has added, such as Recompute.
  std::string wrapping_style;
  bool is_watched = false;
  /// Whether a column or row style's hooks are among these.
  bool sets_boundaries = false;
};

/// Like `hooks_of`, but creates the entry if the module has none.
std::shared_ptr<ModuleHooks> entry_for(const torch::nn::Module& module);

/// From now on, a gradient for one of the module's parameters is an error if a hook of the
/// program's own has never run, or under a StrictMode if a style's wrapper has not.
void watch_for_skipped_hooks(const torch::nn::Module& module);

/// Whether the innermost module that is running has never run before.
inline thread_local bool is_first_hooked_call = false;

/// Whether a layer's boundaries have been set already, so that its ops must not set them again.
inline thread_local bool is_between_boundaries = false;

/// Runs a module's call in place of `run`, which it must call once.
using CallObserver = std::function<Tensors(const torch::nn::Module& module, const Tensors& inputs,
                                           const std::function<Tensors()>& run)>;
/// While this is set, it gets each call that this thread makes through a Hooked holder, and those
/// calls do not count as runs of the hooks.
inline thread_local const CallObserver* call_observer = nullptr;

}  // namespace tessera::detail
