#include <unordered_set>

#include <fmt/ranges.h>

#include <tessera/plans/extension.h>
#include <tessera/plans/hooks/module_hooks.h>
#include <tessera/plans/hooks/module_names.h>
#include <tessera/runtime/support/text.h>

namespace tessera::detail {

std::vector<NamedParameter> distinct_parameters(const torch::nn::Module& root) {
  std::vector<NamedParameter> parameters;
  std::unordered_set<const void*> seen;
  for (const auto& [prefix, module] : modules_by_name(root)) {
    for (const auto& item : module->named_parameters(/*recurse=*/false)) {
      if (item->defined() && seen.insert(item->unsafeGetTensorImpl()).second) {
        parameters.push_back({prefix.empty() ? item.key() : prefix + "." + item.key(), *item});
      }
    }
  }
  return parameters;
}

std::string with_wildcards(const std::string& name) {
  auto parts = split(name, '.');
  std::ranges::replace_if(
      parts, [](const auto& part) { return !part.empty() && std::ranges::all_of(part, isdigit); },
      "*");
  return fmt::format("{}", fmt::join(parts, "."));
}

bool has_forward_hooks(const torch::nn::Module& module) {
  const auto hooks = hooks_of(module);
  return hooks && hooks->before.size() + hooks->after.size() + hooks->wrappers.size() > 0;
}

void add_plan_alias(torch::nn::Module& module, std::string alias) {
  entry_for(module)->aliases.push_back(std::move(alias));
}

}  // namespace tessera::detail
