#include <fstream>

#include <tessera/dtensor/extension.h>
#include <tessera/dtensor/tensor/access.h>
#include <tessera/plans/extension.h>
#include <tessera/runtime/support/allocator.h>

#include "fsdp/network.h"

// What ranks of one host do differently, once a model is large enough.
namespace tessera::testing {
namespace {

auto large_twins() {
  return twins([] { return std::make_shared<Network>(4, 301, 503); });
}

/// How many bytes of this process's mappings other ranks may map too.
int64_t shared_bytes_mapped() {
  std::ifstream maps("/proc/self/maps");
  int64_t bytes = 0;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/memfd:tessera") != std::string::npos) {
      bytes +=
          std::stoll(line.substr(line.find('-') + 1), nullptr, 16) - std::stoll(line, nullptr, 16);
    }
  }
  return bytes;
}

TEST_CASE_RANKS("FSDP ranks that keep freed memory gather into one copy, and reuse it", 2, 3) {
  const auto mesh = line_mesh(world);
  Twins pair(mesh);
  std::tie(pair.model, pair.reference) = large_twins();
  shard_blocks(*pair.model, mesh,
               {.shard_dim = [](const at::Tensor& each) { return each.dim() - 1; }});
  const auto step = [&] {
    const auto batch = torch::randn({5, 301});
    pair.model->forward(shard_batch(batch, mesh)).square().mean().backward();
    pair.reference->forward(batch).square().mean().backward();
    pair.update(kReordered);
  };
  step();
  const int64_t channels = shared_bytes_mapped();
  if (world.rank() == 0) {
    detail::keep_freed_memory();
  }
  step();
  CHECK(shared_bytes_mapped() == channels);
  detail::keep_freed_memory();
  for (int more = 0; more < 3; ++more) {
    step();
  }
  const double unit = 2 * 301 * 503 * 4;
  CHECK(static_cast<double>(shared_bytes_mapped() - channels) / unit ==
        doctest::Approx(2).epsilon(0.01));

  // A copy that only one rank still holds must outlive the gathers that follow.
  const auto& weight = pair.model->blocks[0]->up->weight;
  const auto before = full_tensor(weight).detach().clone();
  auto held = detail::local_values(detail::gather_storage(*detail::state_of(weight), at::kFloat));
  if (world.rank() != 1) {
    held.reset();
  }
  step();
  step();
  CHECK((world.rank() != 1 || held.equal(before)));
}

TEST_CASE_RANKS("replicas that share an update take one process's steps, with a part of the state",
                3, 4) {
  const int64_t tp = world.size() == 4 ? 2 : 1;
  const DeviceMesh mesh(world, {{"dp", world.size() / tp}, {"tp", tp}});
  const auto train_with = [&](const auto& make_optimizer) {
    const auto [model, reference] = large_twins();
    parallelize_module(*model, mesh["tp"],
                       {{"*.up", ColwiseParallel()}, {"*.down", RowwiseParallel()}});
    replicate(*model, mesh["dp"], {.bucket_bytes = 1 << 20});
    detail::share_updates(*model);
    auto optimizer = make_optimizer(*model);
    auto alone = make_optimizer(*reference);
    for (int step = 0; step < 3; ++step) {
      for (int part = 0; part <= step; ++part) {
        const auto batch = torch::randn({5, 301});
        model->forward(shard_batch(batch, mesh["dp"])).square().mean().backward();
        reference->forward(batch).square().mean().backward();
      }
      assert_close(clip_grad_norm(model->parameters(), 0.1),
                   clip_grad_norm(reference->parameters(), 0.1), kReordered);
      const CollectiveRecorder recorder;
      optimizer.step();
      CHECK(recorder.count(Collective::AllGather) == 1);
      CHECK(recorder.collectives().size() == 1);
      alone.step();
      optimizer.zero_grad();
      alone.zero_grad();
      assert_params_equal(*model, *reference, kReordered);
    }
    const auto expected = alone.state_dict();
    for (const auto& [name, state] : optimizer.state_dict()) {
      assert_close(state, expected.at(name), kReordered);
      if (state.dim() == 2) {
        CHECK(detail::local_values(state).numel() < state.numel() / world.size() * 102 / 100);
      }
    }
  };
  train_with([](const Network& model) { return optim::AdamW(model, {.eps = 1e-4}); });
  train_with([](const Network& model) { return optim::SGD(model, {.lr = 0.1, .momentum = 0.9}); });
}

}  // namespace
}  // namespace tessera::testing
