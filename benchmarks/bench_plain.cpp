// The steps of `tessera train` on plain tensors, as the baseline for the cost of sharding.
// Usage: bench_plain MODEL BATCH LENGTH STEPS. It prints the lines of --metrics.

#include <chrono>

#include <fmt/format.h>
#include <torch/torch.h>

#include <tessera/tessera.h>

int main(int count, char** arguments) {
  using namespace tessera;
  return run_main([&] {
    TORCH_CHECK(count == 5, "usage: bench_plain MODEL BATCH LENGTH STEPS");
    // For its threads and its allocator settings.
    World::from_environment({.threads = 1});
    auto model = models::build(models::read_config(arguments[1]));
    optim::AdamW optimizer(*model);
    const auto tokens = torch::randint(model->vocab_size(),
                                       {std::stoll(arguments[2]), std::stoll(arguments[3]) + 1});
    for (int64_t step = 0; step < std::stoll(arguments[4]); ++step) {
      const auto start = std::chrono::steady_clock::now();
      optimizer.zero_grad();
      cross_entropy(model(tokens.slice(1, 0, -1)), tokens.slice(1, 1)).backward();
      clip_grad_norm(model->parameters(), 1);
      optimizer.step();
      const std::chrono::duration<double, std::milli> spent =
          std::chrono::steady_clock::now() - start;
      fmt::print("{{\"step_ms\": {}}}\n", spent.count());
    }
  });
}
