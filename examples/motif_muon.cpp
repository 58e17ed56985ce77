// A small Motif learns to count, under tensor parallelism, with Muon and QK-clip.
//
//   tessera run -n 2 motif_muon

#include <iostream>

#include <torch/torch.h>

#include <tessera/tessera.h>

using namespace tessera;

int main() {
  return run_main([] {
    const auto world = World::from_environment({.keeps_freed_memory = true});
    manual_seed(0);
    const models::MotifConfig config{
        {.vocab_size = 32, .hidden_size = 32, .intermediate_size = 64, .num_attention_heads = 4}};
    auto model = models::motif(config);
    const auto mesh = models::parallelize_motif(*model, world, {.tp = world.size()});
    const auto dp = ParallelMesh(mesh).batch();

    model->tracks_qk_logits = true;
    optim::Muon optimizer(*model, {.lr = 0.02});
    for (int step = 1; step <= 30; ++step) {
      const auto tokens = (torch::randint(32, {8, 1}) + torch::arange(16)) % 32;
      const auto targets = (tokens + 1) % 32;
      const auto loss = cross_entropy(model(shard_batch(tokens, dp)), shard_batch(targets, dp));
      optimizer.zero_grad();
      loss.backward();
      clip_grad_norm(model->parameters(), 1.0);
      optimizer.step();
      optim::qk_clip(*model, /*threshold=*/100);
      if (world.rank() == 0 && (step == 1 || step % 10 == 0)) {
        std::cout << "step " << step << "  loss " << loss.item<float>() << '\n';
      }
    }
  });
}
