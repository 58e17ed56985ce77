#include <fnmatch.h>

#include <tessera/plans/hooks/module_hooks.h>
#include <tessera/plans/hooks/module_names.h>
#include <tessera/runtime/support/text.h>

namespace tessera::detail {
namespace {

void collect(const torch::nn::Module& module, const std::string& name, bool with_aliases,
             std::vector<std::pair<std::string, torch::nn::Module*>>& found) {
  // LibTorch hands out children as mutable even from a const parent.
  found.emplace_back(name, const_cast<torch::nn::Module*>(&module));
  const auto prefix = name.empty() ? name : name + ".";
  for (const auto& child : module.named_children()) {
    collect(*child.value(), prefix + child.key(), with_aliases, found);
    if (const auto hooks = with_aliases ? hooks_of(*child.value()) : nullptr) {
      for (const auto& alias : hooks->aliases) {
        collect(*child.value(), prefix + alias, with_aliases, found);
      }
    }
  }
}

}  // namespace

std::vector<std::pair<std::string, torch::nn::Module*>> modules_by_name(
    const torch::nn::Module& root, bool with_aliases) {
  std::vector<std::pair<std::string, torch::nn::Module*>> found;
  collect(root, "", with_aliases, found);
  return found;
}

bool plan_pattern_matches(const std::string& pattern, const std::string& name) {
  return pattern.empty() == name.empty() &&
         std::ranges::equal(split(pattern, '.'), split(name, '.'), [](auto& wanted, auto& part) {
           return fnmatch(wanted.c_str(), part.c_str(), 0) == 0;
         });
}

void name_modules(const torch::nn::Module& root) {
  for (const auto& [name, module] : modules_by_name(root)) {
    // A name from an outer root is longer, and says more.
    if (const auto hooks = entry_for(*module); name.size() > hooks->name.size()) {
      hooks->name = name;
    }
  }
}

}  // namespace tessera::detail
