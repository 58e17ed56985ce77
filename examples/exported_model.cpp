// Trains a language model that was exported from Python, with tensor parallelism, and writes its
// weights for `load_state_dict`. docs/exported.md shows how to export one.
//
//   tessera run -n 2 exported_model model.pt2 text.txt trained.safetensors

#include <iostream>

#include <tessera/tessera.h>

using namespace tessera;

int main(int count, char** arguments) {
  return run_main([&] {
    TORCH_CHECK(count == 4, "usage: exported_model MODEL.pt2 TEXT OUTPUT.safetensors");
    const std::string file = arguments[1];
    const auto world = World::from_environment();
    const DeviceMesh mesh(world, {{"tp", world.size()}});
    const TokenData data(arguments[2], {.sequence_length = 32});

    auto model = load_exported(file, mesh);
    const auto plan = infer_plan(*model, model->example_inputs(), mesh);
    parallelize_module(*model, mesh, plan);

    optim::AdamW optimizer(*model);
    for (int64_t step = 0; step < 20; ++step) {
      const auto batch = data.batch(/*position=*/4 * step, /*count=*/4);
      const auto logits = model(batch.inputs.to(world.device()));
      const auto loss = cross_entropy(logits, batch.targets.to(world.device()));
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
      if (world.rank() == 0) {
        std::cout << "step " << step + 1 << " loss " << loss.item<float>() << '\n';
      }
    }
    save_weights(*model, world, arguments[3]);
  });
}
