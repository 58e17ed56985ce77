// Greedy generation under tensor parallelism, from a Hugging Face folder:
//
//     tessera run -n 3 build/bin/generate FOLDER prompt.npy 20
//
// scripts/tokenize_text.py makes the prompt, and turns the ids that this prints back into text.
// There is no key-value cache, so each new token costs a pass over all the earlier ones.

#include <iostream>

#include <torch/torch.h>

#include <tessera/tessera.h>

using namespace tessera;

void generate(const std::string& folder, const std::string& prompt, int64_t new_tokens) {
  const auto world = World::from_environment({.keeps_freed_memory = true});
  const auto mesh = ParallelDims{.tp = world.size()}.build_mesh(world);
  auto model = models::load(folder, mesh, {.sequence_parallel = false});
  model->eval();

  const torch::NoGradGuard no_grad;
  auto tokens = read_tokens(prompt, folder).unsqueeze(0).to(world.device());
  for (int64_t index = 0; index < new_tokens; ++index) {
    // The logits are sharded by vocabulary. Every rank gets the same winner.
    const auto next = full_tensor(model(tokens).select(1, -1).argmax(-1, /*keepdim=*/true));
    tokens = torch::cat({tokens, next}, 1);
    if (world.rank() == 0) {
      std::cout << next.item<int64_t>() << (index + 1 < new_tokens ? ' ' : '\n') << std::flush;
    }
  }
}

int main(int count, char** arguments) {
  return run_main([&] {
    TORCH_CHECK(count == 4, "usage: generate FOLDER PROMPT.npy NEW_TOKENS");
    generate(arguments[1], arguments[2], std::stoll(arguments[3]));
  });
}
