// One-process attention on a sequence that the ranks share, and a loss that needs no whole logits.
//
//   tessera run -n 2 long_sequences

#include <iostream>

#include <torch/torch.h>

#include <tessera/tessera.h>

using namespace tessera;

namespace {

constexpr int64_t kVocabulary = 64;
constexpr int64_t kWidth = 32;

struct ReaderImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& tokens) {
    const auto hidden = embedding(tokens);
    const auto qkv = projection(hidden).unflatten(2, {6, -1}).transpose(1, 2).chunk(3, 1);
    const auto mixed =
        at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, /*is_causal=*/true);
    return hidden + mixed.transpose(1, 2).flatten(2);
  }

  nn::Embedding embedding = register_module("embedding", nn::Embedding(kVocabulary, kWidth));
  nn::Linear projection = register_module("projection", nn::Linear(kWidth, 3 * kWidth));
  at::Tensor head = register_parameter("head", torch::zeros({kVocabulary, kWidth}));
};
TESSERA_MODULE(Reader);

}  // namespace

int main() {
  return run_main([] {
    const auto world = World::from_environment();
    const DeviceMesh mesh(world, {{"cp", world.size()}});
    torch::manual_seed(0);
    Reader model;
    parallelize_module(*model, mesh, {{"", ContextParallel()}});
    optim::AdamW optimizer(*model, {.lr = 1e-2});

    for (int step = 1; step <= 40; ++step) {
      const auto tokens = torch::randint(kVocabulary, {1, 501}).to(world.device());
      const auto targets = (tokens + 1) % kVocabulary;
      const auto loss = linear_cross_entropy(model(tokens), {model->head}, targets);
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
      if (world.rank() == 0 && step % 10 == 0) {
        std::cout << "step " << step << "  loss " << loss.item<float>() << '\n';
      }
    }
  });
}
