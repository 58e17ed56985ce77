// Times one model on one rank and under another layout, a step of each in turn, so that a machine
// whose speed drifts slows both alike. It prints a JSON line of milliseconds for each round.
// Usage: bench_scaling plain|tp|fsdp|gathered|replicate MODEL BATCH LENGTH ROUNDS

#include <chrono>
#include <random>

#include <fmt/ranges.h>
#include <torch/torch.h>

#include <tessera/tessera.h>

using namespace tessera;

namespace {

using Step = std::function<void(const at::Tensor& tokens)>;

/// Without a mesh, the model stays plain.
Step make_step(const std::string& source, const std::optional<DeviceMesh>& mesh,
               const models::PlanOptions& plan = {}) {
  const auto model =
      mesh ? models::load(source, *mesh, plan) : models::build(models::read_config(source));
  const auto optimizer = std::make_shared<optim::AdamW>(*model);
  const auto split = [mesh](const at::Tensor& rows) -> at::Tensor {
    return mesh ? shard_batch(rows, ParallelMesh(*mesh).batch()) : rows;
  };
  return [=](const at::Tensor& tokens) {
    optimizer->zero_grad();
    cross_entropy(model(split(tokens.slice(1, 0, -1))), split(tokens.slice(1, 1))).backward();
    clip_grad_norm(model->parameters(), 1);
    optimizer->step();
  };
}

/// Steps with no communication, of a model that each rank has to itself.
std::map<std::string, Step> lone_steps(const std::string& source, const World& world) {
  const auto mesh = ParallelMesh::build(world, {}, {world.rank()});
  const auto step = make_step(source, mesh);
  std::map<std::string, Step> steps;
  steps["one rank"] = [=](const auto& tokens) { world.rank() == 0 ? step(tokens) : void(); };
  if (world.size() > 1) {
    // It shows how much the cores slow each other down.
    steps["side by side"] = step;
    // What replicas would take if their gradients were summed at no cost.
    steps["apart"] = [=](const auto& tokens) { step(tokens.chunk(world.size())[world.rank()]); };
  }
  return steps;
}

std::optional<DeviceMesh> mesh_of(const World& world, const std::string& layout) {
  if (layout == "plain") {
    return std::nullopt;
  }
  const std::map<std::string, ParallelDims> layouts{{"tp", {.tp = world.size()}},
                                                    {"fsdp", {.dp_shard = world.size()}},
                                                    {"gathered", {.dp_shard = world.size()}},
                                                    {"replicate", {.dp_replicate = world.size()}}};
  TORCH_CHECK(layouts.contains(layout),
              "the layout must be plain, tp, fsdp, gathered or replicate");
  return layouts.at(layout).build_mesh(world);
}

}  // namespace

int main(int count, char** arguments) {
  return run_main([&] {
    TORCH_CHECK(count == 6, "usage: bench_scaling LAYOUT MODEL BATCH LENGTH ROUNDS");
    const auto world =
        World::from_environment({.device = c10::kCPU, .threads = 1, .keeps_freed_memory = true});
    const std::string layout = arguments[1];
    const std::string source = arguments[2];
    auto steps = lone_steps(source, world);
    manual_seed(0);
    steps[layout] =
        make_step(source, mesh_of(world, layout), {.reshard_after_forward = layout != "gathered"});
    std::vector<std::pair<std::string, Step>> turns(steps.begin(), steps.end());
    const int64_t vocabulary = models::read_config(source).outline().vocab_size;
    for (int64_t round = 0; round < std::stoll(arguments[5]); ++round) {
      manual_seed(round);
      const auto tokens =
          torch::randint(vocabulary, {std::stoll(arguments[3]), std::stoll(arguments[4]) + 1});
      // In a fixed order, one layout would always follow the step in which a core idles.
      std::ranges::shuffle(turns, std::mt19937(round));
      std::vector<std::string> times;
      for (const auto& [name, step] : turns) {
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
