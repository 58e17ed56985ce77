// Times one model under several layouts, a step of each in turn, so that a machine whose speed
// drifts slows all alike. It prints a JSON line of milliseconds for each round.
// Alone it compares plain tensors with a mesh of one rank, and on several ranks that with the rest.
// Usage: bench_scaling MODEL BATCH LENGTH ROUNDS

#include <chrono>

#include <fmt/ranges.h>
#include <torch/torch.h>

#include <tessera/tessera.h>

using namespace tessera;

namespace {

using Step = std::function<void(const at::Tensor& tokens)>;

/// Without a mesh, the model stays plain.
Step make_step(const std::string& source, const std::optional<DeviceMesh>& mesh) {
  if (mesh && !mesh->contains_this_rank()) {
    return [](const at::Tensor& /*tokens*/) {};
  }
  const auto model =
      mesh ? models::load(source, *mesh) : models::build(models::read_config(source));
  const auto optimizer = std::make_shared<optim::AdamW>(*model);
  const auto split = [mesh](const at::Tensor& rows) -> at::Tensor {
    return mesh ? shard_batch(rows, (*mesh)[{"dp_replicate", "dp_shard"}]) : rows;
  };
  return [=](const at::Tensor& tokens) {
    optimizer->zero_grad();
    cross_entropy(model(split(tokens.slice(1, 0, -1))), split(tokens.slice(1, 1))).backward();
    clip_grad_norm(model->parameters(), 1);
    optimizer->step();
  };
}

std::map<std::string, Step> make_steps(const World& world, const std::string& source) {
  const DeviceMesh first_rank(world, {{"dp_replicate", 1}, {"dp_shard", 1}, {"tp", 1}}, {0});
  std::map<std::string, Step> steps{{"one rank", make_step(source, first_rank)}};
  if (world.size() == 1) {
    steps["plain"] = make_step(source, std::nullopt);
    return steps;
  }
  for (const auto& [name, dims] :
       {std::pair("tp", ParallelDims{.tp = world.size()}),
        std::pair("fsdp", ParallelDims{.dp_shard = world.size()}),
        std::pair("replicate", ParallelDims{.dp_replicate = world.size()})}) {
    manual_seed(0);
    steps[name] = make_step(source, dims.build_mesh(world));
  }
  return steps;
}

}  // namespace

int main(int count, char** arguments) {
  return run_main([&] {
    TORCH_CHECK(count == 5, "usage: bench_scaling MODEL BATCH LENGTH ROUNDS");
    const auto world = World::from_environment({.device = c10::kCPU, .threads = 1});
    const auto steps = make_steps(world, arguments[1]);
    const int64_t vocabulary = std::visit([](const auto& config) { return config.vocab_size; },
                                          models::read_config(arguments[1]));
    for (int64_t round = 0; round < std::stoll(arguments[4]); ++round) {
      manual_seed(round);
      const auto tokens =
          torch::randint(vocabulary, {std::stoll(arguments[2]), std::stoll(arguments[3]) + 1});
      std::vector<std::string> times;
      for (const auto& [name, step] : steps) {
        world.barrier();
        const auto start = std::chrono::steady_clock::now();
        step(tokens);
        world.barrier();
        const std::chrono::duration<double, std::milli> spent =
            std::chrono::steady_clock::now() - start;
        times.push_back(fmt::format("\"{}\": {}", name, spent.count()));
      }
      if (world.rank() == 0) {
        fmt::print("{{{}}}\n", fmt::join(times, ", "));
      }
    }
  });
}
