#include <set>

#include <torch/csrc/jit/frontend/edit_distance.h>

#include <tessera/dtensor/tensor/access.h>
#include <tessera/plans/extension.h>
#include <tessera/plans/gradients/parameters.h>
#include <tessera/plans/hooks/module_hooks.h>
#include <tessera/plans/hooks/module_names.h>
#include <tessera/plans/parallelize.h>
#include <tessera/plans/styles/weight_boundary.h>
#include <tessera/runtime/support/error.h>

namespace tessera {

using namespace detail;

namespace {

using Modules = std::vector<std::pair<std::string, torch::nn::Module*>>;

/// The name that is fewest edits away, with "*" for the indices in it.
std::string nearest_name(const std::string& pattern, const Modules& modules) {
  std::set<std::string> names;
  for (const auto& [name, module] : modules) {
    names.insert(with_wildcards(name));
  }
  return std::ranges::min(names, {}, [&](const std::string& name) {
    return torch::jit::ComputeEditDistance(pattern.c_str(), name.c_str(), 1000);
  });
}

std::vector<ModulePlan> match_styles(torch::nn::Module& root, const DeviceMesh& mesh,
                                     const ParallelPlan& plan) {
  const auto modules = modules_by_name(root, /*with_aliases=*/true);
  std::vector<ModulePlan> plans;
  for (const auto& [pattern, style] : plan) {
    std::set<const void*> matched;
    for (const auto& [name, module] : modules) {
      if (plan_pattern_matches(pattern, name) && matched.insert(module).second) {
        style->apply(plans.emplace_back(*module, mesh, name, style->describe()));
      }
    }
    TESSERA_CHECK(!matched.empty(),
                  "parallelize_module: \"{}\" matches no module of {}.\nNearest: \"{}\".", pattern,
                  root.name(), nearest_name(pattern, modules));
  }
  return plans;
}

struct Placed {
  NamedParameter parameter;
  const ModulePlan* plan;
  Layout layout;
};

std::vector<Placed> place_parameters(const std::vector<ModulePlan>& plans,
                                     const std::vector<NamedParameter>& named) {
  std::unordered_map<const void*, std::string> names;
  for (const auto& parameter : named) {
    names.emplace(parameter.tensor.unsafeGetTensorImpl(), parameter.name);
  }
  std::vector<Placed> placed;
  std::unordered_map<const void*, size_t> places;
  for (const auto& plan : plans) {
    for (const auto& [tensor, placement] : plan.parameters) {
      const auto known = names.find(tensor.unsafeGetTensorImpl());
      const auto name = known != names.end() ? known->second : plan.name + ".weight";
      if (std::holds_alternative<Partial>(placement)) {
        plan.reject(fmt::format("{} cannot be Partial", name));
      }
      const auto spec = spec_on(tensor, plan.mesh);
      const auto present = spec->layout.is_replicated()
                               ? replicated_layout(plan.mesh, tensor.sizes())
                               : spec->layout;
      const auto layout = place(present, plan.mesh, {placement}, "parallelize_module: " + name);
      if (const auto slot = slot_of(tensor); slot && slot->bucket) {
        plan.reject(
            fmt::format("{} is under fully_shard or replicate, which must come last", name));
      }
      if (present != layout && present != present.replicated_on(mask_of(plan.mesh))) {
        plan.reject(fmt::format("{} is {} already", name, spec->to_string()));
      }
      // Tied layers may each place their one weight, if they agree.
      const auto [entry, is_first] = places.emplace(tensor.unsafeGetTensorImpl(), placed.size());
      if (is_first) {
        placed.push_back({{name, tensor}, &plan, layout});
      } else if (const auto& earlier = placed[entry->second];
                 earlier.layout != layout || &earlier.plan->module == &plan.module) {
        plan.reject(fmt::format("{} has a style already: {} on \"{}\"", name, earlier.plan->style,
                                earlier.plan->name));
      }
    }
  }
  return placed;
}

}  // namespace

void ModulePlan::reject(std::string_view reason) const {
  fail("parallelize_module: {} does not fit \"{}\" ({}): {}.", style, name, module.name(), reason);
}

void parallelize_module(torch::nn::Module& root, const DeviceMesh& mesh, const ParallelPlan& plan) {
  TESSERA_CHECK(mesh.ndim() == 1,
                "parallelize_module: the mesh must have one axis, but is {}. Pass a slice such as "
                "mesh[\"tp\"].",
                mesh.to_string());
  std::string description;
  for (const auto& [pattern, style] : plan) {
    description += fmt::format("{}={};", pattern, style->describe());
  }
  check_module(root, mesh, "parallelize_module", description);
  const auto plans = match_styles(root, mesh, plan);
  auto named = distinct_parameters(root);
  std::set<const void*> buffers;
  for (const auto& buffer : root.named_buffers()) {
    named.push_back({buffer.key(), *buffer});
    buffers.insert(buffer->unsafeGetTensorImpl());
  }
  for (const auto& placed : place_parameters(plans, named)) {
    if (const auto& tensor = placed.parameter.tensor;
        buffers.contains(tensor.unsafeGetTensorImpl()) && !tensor.requires_grad()) {
      distribute_buffer(tensor, mesh, placed.layout);
    } else {
      distribute_parameter(placed.parameter, mesh, placed.layout);
    }
  }
  adopt_module(root, mesh);
  for (const auto& matched : plans) {
    const auto hooks = entry_for(matched.module);
    std::ranges::copy(matched.input_hooks, std::back_inserter(hooks->before));
    std::ranges::copy(matched.output_hooks, std::back_inserter(hooks->after));
    std::ranges::copy(matched.wrappers, std::back_inserter(hooks->wrappers));
    hooks->sets_boundaries |= matched.hooks_set_boundaries;
    for (const auto& [weight, boundary] : matched.weight_boundaries) {
      set_weight_boundary(weight, boundary);
    }
    if (!matched.wrappers.empty()) {
      hooks->wrapping_style = matched.style;
      watch_for_skipped_hooks(matched.module);
    }
  }
}

}  // namespace tessera
