#pragma once

#include <atomic>

#include <tessera/plans/hooks.h>

namespace tessera::detail {

/// What is kept beside a module.
struct ModuleHooks {
  /// Tells this module from a later one at the same address.
  std::weak_ptr<const torch::nn::Module> module;
  std::string name;
  std::vector<std::string> aliases;
  std::vector<ForwardHook> before;
  std::vector<ForwardHook> after;
  std::vector<ForwardWrapper> wrappers;
  std::atomic<bool> has_run = false;
};

/// The same as `hooks_of`, but made if need be.
std::shared_ptr<ModuleHooks> entry_for(const torch::nn::Module& module);

/// Whether the innermost module that is running has never run before.
inline thread_local bool is_first_hooked_call = false;

}  // namespace tessera::detail
