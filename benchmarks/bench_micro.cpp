// Times dispatch and collectives on two ranks, in microseconds, under the names of peer_micro.py.

#include <chrono>

#include <fmt/format.h>
#include <torch/torch.h>

#include <tessera/runtime/comm/world_state.h>
#include <tessera/tessera.h>

namespace tessera {
namespace {

constexpr int kRepeats = 7;

template <typename Call>
void report(const World& world, std::string_view name, int calls, Call call) {
  double best = INFINITY;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    world.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (int index = 0; index < calls; ++index) {
      call();
    }
    const std::chrono::duration<double, std::micro> spent =
        std::chrono::steady_clock::now() - start;
    best = std::min(best, spent.count() / calls);
  }
  if (world.rank() == 0) {
    fmt::print("{{\"{}\": {}}}\n", name, best);
  }
}

void time_dispatch(const World& world) {
  const DeviceMesh mesh(world, {{"x", 2}});
  const auto local = torch::randn({4, 4});
  const auto rows = DistributedTensor::from_local(local, mesh, {Shard(0)});
  const auto whole = DistributedTensor::from_local(local, mesh, {Replicate()});
  // In turns, so that a slow spell of the machine meets an op and its plain twin alike.
  for (int turn = 0; turn < 10; ++turn) {
    report(world, "plain add", 2000, [&] { return local + local; });
    report(world, "add", 2000, [&] { return rows + rows; });
    report(world, "plain mm", 2000, [&] { return local.mm(local); });
    report(world, "mm", 2000, [&] { return rows.mm(whole); });
    report(world, "plain view", 2000, [&] { return local.view({4, 2, 2}); });
    report(world, "view", 2000, [&] { return rows.view({8, 2, 2}); });
  }

  // Choosing layouts needs no other rank, so a dry run can have three axes of two.
  const DeviceMesh cube(detail::dry_run_world(0, 8), {{"a", 2}, {"b", 2}, {"c", 2}});
  constexpr int kShapes = 40;
  const auto weight = tessera::ones({8, 8}, cube, {Replicate(), Replicate(), Shard(1)});
  std::vector<at::Tensor> inputs;
  for (int64_t index = 0; index < int64_t{kShapes} * kRepeats; ++index) {
    inputs.push_back(tessera::ones({4 + index, 8}, cube, {Shard(0), Shard(0), Replicate()}));
  }
  auto next = inputs.begin();
  report(world, "mm of a new shape on three axes", kShapes, [&] { return (next++)->mm(weight); });
}

void time_collectives(const World& world) {
  const DeviceMesh mesh(world, {{"x", 2}});
  for (const int64_t kibibytes : {4, 32 << 10}) {
    const auto parts =
        DistributedTensor::from_local(torch::randn({kibibytes * 256}), mesh, {Partial()});
    const auto shards = parts.redistribute({Shard(0)});
    const int calls = kibibytes == 4 ? 2000 : 3;
    const auto name = [&](const char* kind) { return fmt::format("{} {} KiB", kind, kibibytes); };
    report(world, name("all_reduce"), calls, [&] { return parts.redistribute({Replicate()}); });
    report(world, name("all_gather"), calls, [&] { return shards.redistribute({Replicate()}); });
    report(world, name("reduce_scatter"), calls, [&] { return parts.redistribute({Shard(0)}); });
    for (const auto& [dtype, kind] :
         {std::pair(at::kBFloat16, "bf16 all_reduce"), std::pair(at::kHalf, "fp16 all_reduce")}) {
      const auto narrow =
          DistributedTensor::from_local(torch::randn({kibibytes * 512}, dtype), mesh, {Partial()});
      report(world, name(kind), calls, [&] { return narrow.redistribute({Replicate()}); });
    }
  }
}

}  // namespace
}  // namespace tessera

int main() {
  return tessera::run_main([] {
    const auto world = tessera::World::from_environment({.threads = 1, .keeps_freed_memory = true});
    tessera::time_dispatch(world);
    tessera::time_collectives(world);
  });
}
