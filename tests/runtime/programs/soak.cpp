// Long runs, as one rank:
//   soak shm|gloo N   N mixed collectives, every value checked
//   soak training N   N steps of varying sequence length, after which memory must not have grown
//   soak large N      a message of N bytes, over each backend

#include <fstream>

#include <torch/torch.h>
#include <unistd.h>

#include <tessera/models/hugging_face.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/tessera.h>

#include "mixed_collectives.h"

namespace tessera::testing {
namespace {

std::unique_ptr<detail::Backend> open_backend(const World& world, const std::string& name) {
  const detail::Membership members{detail::everyone_in(world).ranks(), world.rank(), "soak-" + name,
                                   std::chrono::minutes(5)};
  std::string obstacle;
  auto backend = name == "gloo" ? make_gloo_backend(members) : make_shm_backend(members, obstacle);
  TESSERA_CHECK(backend && backend->name() == name, "there is no backend {}. {}", name, obstacle);
  return backend;
}

double resident_mib() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return static_cast<double>(pages * getpagesize()) / (1 << 20);
}

std::string train_on_varying_lengths(const World& world, int64_t steps) {
  constexpr double kMostGrowthMib = 4;
  const auto mesh = ParallelDims{.dp_shard = world.size() / 2, .tp = 2}.build_mesh(world);
  auto model = models::load("tiny", mesh, {});
  optim::AdamW optimizer(*model, optim::AdamOptions{});
  const auto dp = mesh[{"dp_replicate", "dp_shard"}];
  std::vector<double> resident;
  for (int64_t step = 0; step < steps; ++step) {
    // The longest first, so that later growth cannot be put down to larger tensors.
    const auto length = step == 0 ? 64 : static_cast<int64_t>(1 + detail::mix(0, step) % 64);
    const auto tokens =
        shard_batch(torch::randint(model->vocab_size(), {2, length}, at::kLong), dp);
    optimizer.zero_grad();
    cross_entropy(model(tokens), tokens).backward();
    clip_grad_norm(model->parameters(), 1.0);
    optimizer.step();
    if ((step + 1) % (steps / 5) == 0) {
      resident.push_back(resident_mib());
    }
  }
  const auto summary = fmt::format("resident MiB after each fifth of {} steps: {:.1f}", steps,
                                   fmt::join(resident, ", "));
  TESSERA_CHECK(resident.back() - resident.front() < kMostGrowthMib, "memory grew; {}", summary);
  return summary;
}

std::string pass_large_message(const World& world, int64_t bytes) {
  const auto words = torch::arange(bytes / 8, at::kLong);
  const auto whole = words.view(at::kByte);
  const auto received = torch::empty({world.rank() == 0 ? 0 : whole.numel()}, at::kByte);
  const detail::Message nothing{torch::empty({0}, at::kByte)};
  std::vector outputs(world.size(), nothing);
  outputs[0] = {world.rank() == 0 ? whole : received};
  for (const char* name : {"shm", "gloo"}) {
    received.zero_();
    const auto backend = open_backend(world, name);
    if (const auto finish =
            backend->all_gather({}, world.rank() == 0 ? outputs[0] : nothing, outputs)) {
      finish();
    }
    TESSERA_CHECK(outputs[0][0].view(at::kLong).equal(words), "{} changed the message.", name);
  }
  return fmt::format("{} bytes arrived whole", whole.numel());
}

std::string soak(const World& world, const std::string& mode, int64_t count) {
  if (mode == "training") {
    return train_on_varying_lengths(world, count);
  }
  if (mode == "large") {
    return pass_large_message(world, count);
  }
  run_mixed_collectives(*open_backend(world, mode), world.rank(), world.size(), count);
  return fmt::format("{} collectives on {} ranks over {} were right", count, world.size(), mode);
}

}  // namespace
}  // namespace tessera::testing

int main(int count, char** arguments) {
  return tessera::run_main([&] {
    TESSERA_CHECK(count == 3 && std::stoll(arguments[2]) >= 5,
                  "usage: soak shm|gloo|training|large N, with N at least 5");
    const auto world = tessera::World::from_environment(
        {.device = at::kCPU, .threads = 1, .keeps_freed_memory = true});
    const auto summary = tessera::testing::soak(world, arguments[1], std::stoll(arguments[2]));
    world.barrier();
    if (world.rank() == 0) {
      fmt::print("{}\n", summary);
    }
  });
}
