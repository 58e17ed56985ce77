#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/plans/hooks/gradient_hook.h>
#include <tessera/plans/hooks/module_hooks.h>
#include <tessera/plans/hooks/module_names.h>
#include <tessera/plans/hooks/moved_arguments.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera {
namespace detail {

namespace {

/// LibTorch's modules have no member for hooks, so this table holds them by the module's address.
struct HookTable {
  static HookTable& get() {
    static auto* const table = new HookTable;
    return *table;
  }

  std::mutex mutex;
  std::unordered_map<const torch::nn::Module*, std::shared_ptr<ModuleHooks>> entries;
  size_t next_sweep = 0;
};

Tensors run_wrappers(const ModuleHooks& hooks, size_t first, const ForwardCall& call,
                     Tensors inputs) {
  const ScopedValue inside(is_between_boundaries, hooks.sets_boundaries);
  if (first == hooks.wrappers.size()) {
    return call.run(std::move(inputs));
  }
  const ForwardCall inner{
      [&](Tensors values) { return run_wrappers(hooks, first + 1, call, std::move(values)); },
      [&]() -> ForwardFunction {
        return [hooks = hooks_of(*hooks.module.lock()), first,
                again = call.retain()](Tensors values) {
          return run_wrappers(*hooks, first + 1, {again, [&] { return again; }}, std::move(values));
        };
      }};
  return hooks.wrappers[first](inner, std::move(inputs));
}

std::shared_ptr<ModuleHooks> entry_for_own_hook(const torch::nn::Module& module) {
  watch_for_skipped_hooks(module);
  auto hooks = entry_for(module);
  hooks->awaits_own_hook = true;
  return hooks;
}

void refuse_skipped_hooks(const ModuleHooks& hooks) {
  const auto module = hooks.module.lock();
  if (!module) {
    return;
  }
  constexpr std::string_view kAdvice =
      "Call the module through a Hooked holder, and not through a stock one or its forward()";
  TESSERA_CHECK(!hooks.awaits_own_hook,
                "a forward hook of {}{} has never run, though the module's parameters are getting "
                "gradients. {}.",
                module->name(), hooks.name.empty() ? "" : fmt::format(" \"{}\"", hooks.name),
                kAdvice);
  if (!hooks.has_run && !hooks.wrapping_style.empty()) {
    const ScopedValue<std::string_view> op(Recording::op, hooks.wrapping_style);
    const ScopedValue<std::string_view> place(Recording::module, hooks.name);
    refuse_if_strict([&] { return fmt::format("its hook, which has never run. {}", kAdvice); });
  }
}

std::shared_ptr<ModuleHooks> find_entry(const torch::nn::Module& module) {
  auto& table = HookTable::get();
  const std::scoped_lock lock(table.mutex);
  const auto found = table.entries.find(&module);
  return found == table.entries.end() || found->second->module.expired() ? nullptr : found->second;
}

Tensors run_with_hooks(const ModuleHooks& hooks, const ForwardCall& call, Tensors inputs) {
  MovedArguments moved(hooks.before, inputs);
  auto outputs = run_wrappers(hooks, 0, call, std::move(inputs));
  moved.finish(hooks.after, outputs);
  return outputs;
}

}  // namespace

std::shared_ptr<ModuleHooks> hooks_of(const torch::nn::Module& module) {
  auto hooks = find_entry(module);
  return hooks || call_observer == nullptr ? hooks
                                           : std::make_shared<ModuleHooks>(module.weak_from_this());
}

std::shared_ptr<ModuleHooks> entry_for(const torch::nn::Module& module) {
  if (auto hooks = find_entry(module)) {
    return hooks;
  }
  auto& table = HookTable::get();
  const std::scoped_lock lock(table.mutex);
  if (table.entries.size() >= table.next_sweep) {
    std::erase_if(table.entries, [](const auto& entry) { return entry.second->module.expired(); });
    table.next_sweep = 2 * table.entries.size();
  }
  return table.entries[&module] = std::make_shared<ModuleHooks>(module.weak_from_this());
}

Tensors run_hooked(ModuleHooks& hooks, const ForwardCall& call, Tensors inputs) {
  const ScopedValue<std::string_view> module(Recording::module, hooks.name);
  if (call_observer != nullptr) {
    return (*call_observer)(*hooks.module.lock(), inputs,
                            [&] { return run_with_hooks(hooks, call, inputs); });
  }
  const ScopedValue is_first(is_first_hooked_call, !hooks.has_run.exchange(true));
  hooks.awaits_own_hook = false;
  return run_with_hooks(hooks, call, std::move(inputs));
}

void watch_for_skipped_hooks(const torch::nn::Module& module) {
  const auto hooks = entry_for(module);
  if (std::exchange(hooks->is_watched, true)) {
    return;
  }
  for (const auto& parameter : module.parameters()) {
    before_each_gradient(parameter, [weak = std::weak_ptr(hooks)](const at::Tensor& /*gradient*/) {
      if (const auto alive = weak.lock()) {
        refuse_skipped_hooks(*alive);
      }
    });
  }
}

}  // namespace detail

void register_forward_pre_hook(torch::nn::Module& module, ForwardHook hook) {
  detail::entry_for_own_hook(module)->before.push_back(std::move(hook));
}

void register_forward_hook(torch::nn::Module& module, ForwardHook hook) {
  detail::entry_for_own_hook(module)->after.push_back(std::move(hook));
}

void register_forward_wrapper(torch::nn::Module& module, ForwardWrapper wrapper) {
  detail::entry_for_own_hook(module)->wrappers.push_back(std::move(wrapper));
}

std::vector<std::string> skipped_hooks(const torch::nn::Module& root) {
  std::vector<std::string> names;
  for (const auto& [name, module] : detail::modules_by_name(root)) {
    const auto hooks = detail::hooks_of(*module);
    if (hooks && !hooks->has_run &&
        hooks->before.size() + hooks->after.size() + hooks->wrappers.size() > 0) {
      names.push_back(name);
    }
  }
  return names;
}

}  // namespace tessera
