// A kernel of your own with a sharding rule, in a module of your own with a style.
// Run it with: tessera run -n 2 custom_rule_and_style

#include <iostream>

#include <torch/library.h>
#include <torch/torch.h>

#include <tessera/tessera.h>

using namespace tessera;

namespace {

// The kernel reads raw memory, and knows nothing of ranks.
at::Tensor scale_columns_cpu(const at::Tensor& matrix, const at::Tensor& gains) {
  auto result = matrix.clone();
  auto values = result.accessor<float, 2>();
  for (int64_t row = 0; row < result.size(0); ++row) {
    for (int64_t column = 0; column < result.size(1); ++column) {
      values[row][column] *= gains.accessor<float, 1>()[column];
    }
  }
  return result;
}

at::Tensor scale_columns(const at::Tensor& matrix, const at::Tensor& gains) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("example::scale_columns", "")
                             .typed<decltype(scale_columns)>();
  return op.call(matrix, gains);
}

// Backward is written in ops, so it too needs to know nothing of ranks.
struct ScaleColumns : torch::autograd::Function<ScaleColumns> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& matrix,
                            const at::Tensor& gains) {
    context->save_for_backward({matrix, gains});
    return scale_columns(matrix, gains);
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const auto saved = context->get_saved_variables();
    return {scale_columns(gradients[0], saved[1]), (gradients[0] * saved[0]).sum(0)};
  }
};

struct GainImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input) const { return ScaleColumns::apply(input, gains); }
  at::Tensor gains = register_parameter("gains", torch::linspace(1, 2, 5));
};
TESSERA_MODULE(Gain);

// A style says where a module's parameters lie, and what happens at its boundaries.
struct GainParallel : ParallelStyle {
  std::string describe() const override { return "GainParallel()"; }

  void apply(ModulePlan& plan) const override {
    const auto* gain = plan.module.as<GainImpl>();
    if (gain == nullptr) {
      plan.reject("it is not a Gain");
    }
    plan.parameters.emplace_back(gain->gains, Shard(0));
    plan.input_hooks.emplace_back(
        [mesh = plan.mesh](Tensors& inputs) { inputs[0] = pin_layout(inputs[0], mesh, Shard(1)); });
  }
};

void compare(const World& world) {
  // Rows and columns may be cut, and the gains are then cut as the columns are.
  register_rule("example::scale_columns", Rule("rc,c->rc").linear_in_each());

  Gain sharded;
  Gain reference;
  parallelize_module(*sharded, DeviceMesh(world, {{"tp", world.size()}}), {{"", GainParallel()}});

  // Without the rule the op would take the fallback, which strict mode refuses.
  const StrictMode strict;
  const auto input = torch::randn({3, 5});
  const auto output = sharded(input);
  const auto expected = reference(input);
  output.square().sum().backward();
  expected.square().sum().backward();

  TORCH_CHECK(full_tensor(output).allclose(expected), "the output differs from one process");
  TORCH_CHECK(full_tensor(sharded->gains.grad()).allclose(reference->gains.grad()),
              "the gradient differs from one process");
  if (world.rank() == 0) {
    std::cout << DistributedTensor(output).picture() << "It equals that of one process.\n";
  }
}

}  // namespace

TORCH_LIBRARY(example, library) {
  library.def("scale_columns(Tensor matrix, Tensor gains) -> Tensor");
  library.impl("scale_columns", c10::kCPU, scale_columns_cpu);
}

int main() {
  return run_main([] { compare(World::from_environment({.device = c10::kCPU})); });
}
