#include <ATen/CPUGeneratorImpl.h>
#include <torch/autograd.h>

#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/testing/comparison.h>

namespace tessera::testing {
namespace {

/// The same on every rank, whatever has been drawn before.
at::Tensor fixed_noise(at::IntArrayRef sizes, uint64_t seed) {
  return at::randint(-4, 5, sizes, at::detail::createCPUGenerator(seed), at::kDouble) / 4;
}

struct Outcome {
  Tensors results;
  Tensors inputs_after;
  Tensors gradients;
};

Outcome run(const Computation& computation, const Tensors& inputs, const Tensors& like) {
  Tensors leaves;
  Outcome outcome;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const auto leaf = inputs[index].detach().requires_grad_(like[index].requires_grad());
    if (leaf.requires_grad()) {
      leaves.push_back(leaf);
    }
    // A leaf cannot be written in place, so the computation gets a copy.
    outcome.inputs_after.push_back(leaf.clone());
  }
  outcome.results = computation(outcome.inputs_after);
  Tensors roots;
  Tensors seeds;
  for (const auto& result : outcome.results) {
    if (result.defined() && result.requires_grad()) {
      roots.push_back(result);
      seeds.push_back(fixed_noise(result.sizes(), roots.size()).to(result.options()));
      // Gradients usually arrive laid out as the result is.
      if (is_distributed_tensor(result)) {
        seeds.back() = at::zeros_like(result).copy_(seeds.back());
      }
    }
  }
  if (!roots.empty()) {
    outcome.gradients =
        torch::autograd::grad(roots, leaves, seeds, false, false, /*allow_unused=*/true);
  }
  return outcome;
}

std::string first_difference(const char* what, const Tensors& actual, const Tensors& expected,
                             Tolerance tolerance) {
  if (actual.size() != expected.size()) {
    return fmt::format("got {} of {}, expected {}", actual.size(), what, expected.size());
  }
  for (size_t index = 0; index < actual.size(); ++index) {
    if (const auto problem = difference(actual[index], expected[index], tolerance);
        !problem.empty()) {
      return fmt::format("{} {}: {}", what, index, problem);
    }
  }
  return "";
}

}  // namespace

std::string compare_with_unsharded(const Computation& computation, const Tensors& inputs,
                                   const Tensors& distributed, Tolerance tolerance) {
  Outcome expected;
  Outcome actual;
  const auto plain_error = error_of([&] { expected = run(computation, inputs, inputs); });
  if (!plain_error.empty()) {
    return "the unsharded computation threw: " + plain_error;
  }
  actual = run(computation, distributed, inputs);
  auto problem = first_difference("result", actual.results, expected.results, tolerance);
  problem += first_difference("input", actual.inputs_after, expected.inputs_after, tolerance);
  return problem + first_difference("gradient", actual.gradients, expected.gradients, tolerance);
}

DistributedTensor scatter_parts(const at::Tensor& tensor, const DeviceMesh& mesh,
                                const Placements& placements) {
  const at::NoGradGuard no_grad;
  auto spread = distribute_tensor(tensor, mesh, placements);
  if (!tensor.is_floating_point() || tensor.dim() == 0) {
    return spread;
  }
  const auto part = spread.to_local();
  const auto names = mesh.axis_names();
  for (size_t axis = 0; axis < placements.size(); ++axis) {
    const auto* partial = std::get_if<Partial>(&placements[axis]);
    const int64_t size = mesh.size(names[axis]);
    if (partial == nullptr || size == 1) {
      continue;
    }
    const int64_t position = mesh.local_rank(names[axis]);
    const auto noise = fixed_noise(part.sizes(), axis).to(part.options());
    // The last rank cancels the noise that the others add, so the parts still reduce to `tensor`.
    const auto share = static_cast<double>(position + 1 < size ? 1 : 1 - size);
    if (partial->op == ReduceOp::Product) {
      part.mul_(std::pow(2.0, share));
    } else if (partial->op == ReduceOp::Max || partial->op == ReduceOp::Min) {
      const auto holds = (noise * 4 + 4).remainder(size).eq(position);
      part.add_(~holds, partial->op == ReduceOp::Max ? -1 : 1);
    } else {
      part.add_(noise, share);
    }
  }
  return spread;
}

std::string check_rule(const Computation& computation, const Tensors& inputs,
                       const DeviceMesh& mesh, Tolerance tolerance, int64_t most_cases) {
  const auto choices = [](const at::Tensor& input) {
    return input.dim() + (input.is_floating_point() ? 2 : 1);
  };
  double combinations = 1;
  for (const auto& input : inputs) {
    combinations *= std::pow(choices(input), mesh.ndim());
  }
  const bool samples = combinations > static_cast<double>(most_cases);
  for (int64_t index = 0; index < (samples ? most_cases : std::llround(combinations)); ++index) {
    uint64_t code = samples ? detail::mix(1, index) : index;
    Tensors distributed;
    std::vector<std::string> layouts;
    Tensors values;
    for (const auto& input : inputs) {
      Placements placements;
      for (int64_t axis = 0; axis < mesh.ndim(); ++axis, code /= choices(input)) {
        const auto choice = static_cast<int64_t>(code % choices(input));
        placements.push_back(choice < input.dim()    ? Placement(Shard(choice))
                             : choice == input.dim() ? Placement(Replicate())
                                                     : Placement(Partial()));
      }
      distributed.push_back(scatter_parts(input, mesh, placements));
      values.push_back(full_tensor(distributed.back()).requires_grad_(input.requires_grad()));
      layouts.push_back(to_string(placements));
    }
    if (auto problem = compare_with_unsharded(computation, values, distributed, tolerance);
        !problem.empty()) {
      return fmt::format("with inputs {}: {}", fmt::join(layouts, ", "), problem);
    }
  }
  return "";
}

}  // namespace tessera::testing
