// What `tessera train` does, through the public API:
//
//     tessera run -n 4 build/bin/train_llama README.md [MODEL] [STEPS]
//
// MODEL is a Hugging Face folder, a config.json or a preset. The losses are the same for any -n.

#include <iostream>

#include <tessera/tessera.h>

using namespace tessera;

constexpr int64_t kBatch = 8;
constexpr int64_t kLength = 128;
constexpr uint64_t kSeed = 0;

void train_llama(const std::string& data_file, const std::string& source, int64_t steps) {
  const auto world = World::from_environment({.keeps_freed_memory = true});
  const int64_t tp = world.size() % 2 == 0 ? 2 : 1;
  const auto mesh = ParallelDims{.dp_shard = world.size() / tp, .tp = tp}.build_mesh(world);
  const auto dp = ParallelMesh(mesh).batch();

  // Applies tensor parallelism and FSDP. Each rank makes, or reads, only its own shards.
  manual_seed(kSeed);
  auto model = models::load(source, mesh);
  optim::AdamW optimizer(*model, {.lr = default_learning_rate(source)});
  const TokenData data(data_file, {.sequence_length = kLength,
                                   .vocab_size = model->vocab_size(),
                                   .shuffle_seed = kSeed,
                                   .model = source});

  for (int64_t step = 1; step <= steps; ++step) {
    const RandomStream dropout("step", step);
    const auto batch = data.batch((step - 1) * kBatch, kBatch);
    // Examples that are packed into one row must not see each other.
    const auto documents =
        batch.documents.defined() ? shard_batch(batch.documents, dp) : at::Tensor();
    const auto logits = model->forward(shard_batch(batch.inputs, dp), {}, {}, documents);
    const auto loss = cross_entropy(logits, shard_batch(batch.targets, dp));
    optimizer.zero_grad();
    loss.backward();
    clip_grad_norm(model->parameters(), /*max_norm=*/1);
    optimizer.step();
    if (world.rank() == 0) {
      std::cout << "step " << step << " loss " << loss.item<double>() << '\n' << std::flush;
    }
  }
}

int main(int count, char** arguments) {
  return run_main([&] {
    TORCH_CHECK(count >= 2 && count <= 4, "usage: train_llama DATA [MODEL] [STEPS]");
    train_llama(arguments[1], count > 2 ? arguments[2] : "tiny",
                count > 3 ? std::stoll(arguments[3]) : 100);
  });
}
