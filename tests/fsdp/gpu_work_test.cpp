// What FSDP costs a GPU: how many ops it launches, and what it waits for.

#include "fsdp/network.h"
#include "simulated_gpu/simulation.h"

namespace tessera::testing {
namespace {

/// Calls `work`, and counts its kernels and collectives.
int64_t count_device_ops(const std::function<void()>& work) {
  const CollectiveRecorder recorder;
  int64_t kernels = 0;
#ifdef TESSERA_CAN_SIMULATE_GPUS
  kernels -= simulated_gpu::count_device_ops();
  work();
  kernels += simulated_gpu::count_device_ops();
#else
  work();
#endif
  return kernels + std::ssize(recorder.collectives());
}

struct OpsOfPasses {
  int64_t first;
  /// That of a further micro-batch, which adds to the gradients of the first.
  int64_t further;
};

OpsOfPasses count_llama_ops(const World& world, int64_t blocks, bool shards) {
  auto config = tiny_llama();
  config.num_hidden_layers = blocks;
  config.hidden_size = 32;
  config.intermediate_size = 48;
  auto model = models::llama(config);
  auto text = Text::random(config.vocab_size, 2, 8);
  if (shards) {
    const auto mesh = ParallelDims{.dp_shard = world.size()}.build_mesh(world);
    models::parallelize(*model, mesh);
    text = text.split_over(mesh);
  } else {
    model->to(world.device());
  }
  const auto pass = [&] {
    const auto loss = [&] {
      const Autocast autocast(world.device(), at::kBFloat16);
      return loss_of(*model, text);
    }();
    loss.backward();
  };
  // The first pass teaches the units their order and their dtypes.
  pass();
  model->zero_grad();
  return {count_device_ops(pass), count_device_ops(pass)};
}

OpsOfPasses count_block_ops(const World& world, bool shards) {
  const auto fewer = count_llama_ops(world, 2, shards);
  const auto more = count_llama_ops(world, 3, shards);
  return {more.first - fewer.first, more.further - fewer.further};
}

}  // namespace

TEST_SUITE("the work of a GPU" *
           doctest::skip(std::getenv("TESSERA_TEST_SIMULATES_GPUS") == nullptr)) {
  TEST_CASE_RANKS("FSDP adds at most 15 ops to a Llama block's forward and backward in bf16", 2) {
    const auto plain = count_block_ops(world, /*shards=*/false);
    const auto sharded = count_block_ops(world, /*shards=*/true);
    INFO("unsharded ", plain.first, " and ", plain.further, ", under FSDP ", sharded.first, " and ",
         sharded.further);
    REQUIRE(plain.first > 20);
    CHECK(sharded.first - plain.first <= 15);
    CHECK(sharded.further - plain.further <= 15);
  }

  TEST_CASE_RANKS("backward computes a block while the replicas sum an earlier one", 4) {
    const Twins pair(plane_mesh(world));
    shard_blocks(*pair.model, pair.mesh);
    const auto hidden = pair.model->blocks[0]->forward(shard_batch(counting({4, 5}), pair.mesh));
    const CollectiveRecorder recorder;
    bool has_looked = false;
    // By now blocks 3, 2 and 1 are done, so the sum of block 2 has just been started.
    hidden.register_hook([&](const at::Tensor& /*gradient*/) {
      const auto is_summed = [&](size_t block) {
        return placements_of(pair.model->blocks[block]->up->weight.grad())[0] ==
               Placement(Replicate());
      };
      CHECK(recorder.count(Collective::AllReduce) == 2);
      CHECK(is_summed(3));
      CHECK_FALSE(is_summed(2));
      has_looked = true;
    });
    auto output = hidden;
    for (size_t block = 1; block < 4; ++block) {
      output = pair.model->blocks[block]->forward(output);
    }
    output.backward(at::ones_like(output));
    CHECK(has_looked);
  }
}

TEST_CASE_RANKS("a further micro-batch does not write to a gradient that the program holds", 2) {
  const Twins pair(line_mesh(world));
  shard_blocks(*pair.model, pair.mesh);
  pair.backward();
  Tensors held;
  for (const auto& network : {pair.model, pair.reference}) {
    network->blocks[1]->up->weight.register_hook(
        [&](const at::Tensor& gradient) { held.push_back(gradient.t()); });
    network->blocks[2]->up->weight.register_hook(
        [](const at::Tensor& gradient) { return gradient * 0.5; });
  }
  pair.backward([&](Network& network, const at::Tensor& input) {
    // The gradient that reaches this weight is a view of the one that the hook holds.
    const auto columns = network.blocks[0]->up->weight.t();
    columns.register_hook([&](const at::Tensor& gradient) { held.push_back(gradient); });
    const auto hidden = network.blocks[0]->down(input.mm(columns));
    return network.blocks[2]->forward(network.blocks[1]->forward(hidden));
  });
  REQUIRE(held.size() == 4);
  assert_close(held[0], held[2]);
  assert_close(held[1], held[3]);
  pair.update();
}

}  // namespace tessera::testing
