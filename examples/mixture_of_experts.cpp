// A mixture of experts in a module of one's own, with the experts spread over the ranks.
//
//   tessera run -n 2 mixture_of_experts

#include <iostream>

#include <torch/torch.h>

#include <tessera/tessera.h>

using namespace tessera;

int main() {
  return run_main([] {
    const auto world = World::from_environment();
    const DeviceMesh mesh(world, {{"ep", world.size()}});
    torch::manual_seed(0);
    models::Mixture layer(models::MixtureOptions{.width = 8, .inner_width = 32, .experts = 5});
    parallelize_module(*layer, mesh, {{"", ExpertParallel()}});
    optim::AdamW optimizer(*layer, {.lr = 1e-2});

    for (int step = 1; step <= 100; ++step) {
      const auto tokens = shard_batch(torch::randn({4, 16, 8}), mesh);
      const models::RoutingRecorder routings;
      const auto error = torch::mse_loss(layer(tokens), tokens.sin());
      const auto loss = error + 0.01 * routings.balancing_loss();
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
      if (world.rank() == 0 && step % 20 == 0) {
        std::cout << "step " << step << "  loss " << loss.item<float>() << '\n';
      }
    }
  });
}
