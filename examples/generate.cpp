// Greedy generation under tensor parallelism, from a Hugging Face folder and a prompt of token ids:
//
//     tessera run -n 3 build/bin/generate FOLDER prompt.npy 20
//
// `tessera generate` does the same from text to text.

#include <iostream>

#include <tessera/tessera.h>

using namespace tessera;

void generate(const std::string& folder, const std::string& prompt, int64_t new_tokens) {
  const auto world = World::from_environment();
  const auto mesh = ParallelDims{.tp = world.size()}.build_mesh(world);
  auto model = models::load(folder, mesh, {.sequence_parallel = false});

  const auto ids = read_tokens(prompt, folder);
  const models::TokenIds tokens(ids.data_ptr<int64_t>(), ids.data_ptr<int64_t>() + ids.numel());
  int64_t printed = 0;
  const auto print = [&](size_t /*row*/, int64_t token) {
    if (world.rank() == 0) {
      std::cout << token << (++printed < new_tokens ? ' ' : '\n') << std::flush;
    }
  };
  models::generate(*model, {tokens}, {.max_tokens = new_tokens, .on_token = print});
}

int main(int count, char** arguments) {
  return run_main([&] {
    TORCH_CHECK(count == 4, "usage: generate FOLDER PROMPT.npy NEW_TOKENS");
    generate(arguments[1], arguments[2], std::stoll(arguments[3]));
  });
}
