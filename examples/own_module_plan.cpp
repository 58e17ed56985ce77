// Tensor parallelism for a module of your own: the module stays one-process code, and a plan says
// how to cut it. The program prints what the plan costs.
//
//   tessera run -n 2 own_module_plan

#include <iostream>

#include <torch/torch.h>

#include <tessera/tessera.h>

using namespace tessera;

// The holders of tessera::nn and TESSERA_MODULE run a plan's hooks. Stock holders work too, with
// more communication.
struct FeedForwardImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& input) { return input + down(at::gelu(up(input))); }

  nn::Linear up = register_module("up", nn::Linear(16, 50));
  nn::Linear down = register_module("down", nn::Linear(50, 16));
};
TESSERA_MODULE(FeedForward);

int main() {
  return run_main([] {
    const auto world = World::from_environment();
    const DeviceMesh mesh(world, {{"tp", world.size()}});
    FeedForward model;
    model->to(world.device());
    const auto input = torch::randn({4, 16}).to(world.device()).requires_grad_();
    const auto expected = model(input).detach();

    parallelize_module(*model, mesh, {{"up", ColwiseParallel()}, {"down", RowwiseParallel()}});

    const CollectiveRecorder recorder;
    const auto output = model(input);
    output.sum().backward();
    const auto traffic = recorder.to_string();

    TORCH_CHECK(full_tensor(output).allclose(expected, 1e-5, 1e-5), "the plan changed the result");
    if (world.rank() == 0) {
      std::cout << DistributedTensor(model->up->weight).picture() << '\n'
                << traffic << "\nThe output equals that of one process.\n";
    }
  });
}
