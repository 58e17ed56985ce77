// Tensor parallelism for a stock Transformer, with no plan written by hand. The program prints the
// plan that it finds, and the collectives of one step.
//
//   tessera run -n 2 inferred_plan

#include <iostream>

#include <torch/torch.h>

#include <tessera/tessera.h>

using namespace tessera;

int main() {
  return run_main([] {
    const auto world = World::from_environment();
    const DeviceMesh mesh(world, {{"tp", world.size()}});
    const auto layer = torch::nn::TransformerEncoderLayerOptions(32, 4).dim_feedforward(128);
    torch::nn::TransformerEncoder model(torch::nn::TransformerEncoderOptions(layer, 2));
    model->to(world.device());
    model->eval();
    const auto input = torch::randn({10, 2, 32}).to(world.device());
    const auto expected = model(input).detach();

    const auto plan = infer_plan(*model, {input}, mesh);
    parallelize_module(*model, mesh, plan);

    const CollectiveRecorder recorder;
    const auto output = model(input);
    output.sum().backward();
    const auto traffic = recorder.to_string();

    TORCH_CHECK(full_tensor(output).allclose(expected, 1e-4, 1e-4), "the plan changed the result");
    if (world.rank() == 0) {
      std::cout << plan << '\n' << traffic << "\nThe output equals that of one process.\n";
    }
  });
}
