#include <tessera/plans/boundary.h>
#include <tessera/plans/styles.h>
#include <tessera/runtime/support/error.h>

// The styles of the axes that divide experts and sequences.
namespace tessera {

std::string ExpertParallel::describe() const {
  return "ExpertParallel()";
}

void ExpertParallel::apply(ModulePlan& plan) const {
  for (const auto& parameter : plan.module.parameters()) {
    if (parameter.defined() && parameter.dim() == 3) {
      plan.parameters.emplace_back(parameter, Shard(0, {.balanced = true}));
    }
  }
  if (plan.parameters.empty()) {
    plan.reject("it has no stacked experts, which are parameters of three dims");
  }
}

std::string ContextParallel::describe() const {
  return fmt::format("ContextParallel(dim={})", dim_);
}

void ContextParallel::apply(ModulePlan& plan) const {
  plan.input_hooks.emplace_back([mesh = plan.mesh, dim = dim_, name = plan.name](Tensors& inputs) {
    TESSERA_CHECK(
        !inputs.empty() && inputs[0].defined() && dim < inputs[0].dim() && dim >= -inputs[0].dim(),
        "ContextParallel: the first argument of \"{}\" must be a tensor with a dim {}.", name, dim);
    // One token, as in generation, is cheaper to compute on every rank.
    if (inputs[0].size(dim) > 1) {
      inputs[0] = pin_layout(inputs[0], mesh, Shard(dim, {.zigzag = true}));
    }
  });
}

}  // namespace tessera
