// An ordinary LibTorch training loop, made data parallel by the four lines marked "added".
//
//   tessera run -n 2 data_parallel

#include <iostream>

#include <torch/torch.h>

#include <tessera/tessera.h>

int main() {
  return tessera::run_main([] {
    torch::manual_seed(0);
    const auto world = tessera::World::from_environment();          // added
    const tessera::DeviceMesh mesh(world, {{"dp", world.size()}});  // added
    torch::nn::Sequential model(torch::nn::Linear(8, 64), torch::nn::Tanh(),
                                torch::nn::Linear(64, 1));
    tessera::fully_shard(*model, mesh);  // added; or tessera::replicate
    torch::optim::AdamW optimizer(model->parameters(), 1e-2);

    for (int step = 1; step <= 100; ++step) {
      auto inputs = torch::randn({32, 8});
      inputs = tessera::shard_batch(inputs, mesh);  // added
      const auto targets = inputs.sum(1, /*keepdim=*/true).tanh();
      const auto loss = torch::mse_loss(model->forward(inputs), targets);
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
      // The loss is the mean over the whole batch, the same on any number of ranks.
      if (world.rank() == 0 && step % 20 == 0) {
        std::cout << "step " << step << "  loss " << loss.item<float>() << '\n';
      }
    }
  });
}
