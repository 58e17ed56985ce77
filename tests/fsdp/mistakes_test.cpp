#include "fsdp/network.h"
#include "support/common.h"

namespace tessera::testing {

TEST_SUITE("data-parallel mistakes, on any device") {
  TEST_CASE_RANKS("ranks that use different parameters of one size are stopped", 2) {
    const auto mesh = line_mesh(world);
    Network network;
    replicate(network, mesh);
    const auto loss =
        network.blocks[world.rank()]->forward(shard_batch(counting({4, 5}), mesh)).sum();
    assert_throws([&] { loss.backward(); }, {"ranks disagree", "rank 0", "rank 1"});
  }

  TEST_CASE_RANKS("a plain batch that differs by rank is an error that names shard_batch", 2) {
    const auto mesh = line_mesh(world);
    const auto own_batch = counting({4, 5}) + world.rank();
    Network sharded;
    shard_blocks(sharded, mesh);
    assert_throws([&] { sharded.forward(own_batch); }, {"rank 1", "shard_batch"});
    Network replicated;
    replicate(replicated, mesh);
    assert_throws([&] { replicated.forward(own_batch); }, {"rank 1", "shard_batch"});
    auto llama = models::llama(tiny_llama());
    models::parallelize(*llama, ParallelDims{.dp_shard = 2}.build_mesh(world));
    assert_throws([&] { llama(own_batch.to(at::kLong)); }, {"rank 1", "shard_batch"});
  }

  TEST_CASE_RANKS("such a batch is noticed by casts of the parameters too", 2) {
    const auto mesh = line_mesh(world);
    const auto batch = counting({4, 5}).to(world.device());
    for (const bool shards : {false, true}) {
      Network mixed(1);
      Network widened(1);
      for (auto* network : {&mixed, &widened}) {
        shards ? void(shard_blocks(*network, mesh)) : replicate(*network, mesh);
      }
      widened.to(at::kDouble);
      assert_throws([&] { widened.forward(batch.to(at::kDouble) + world.rank()); },
                    {"rank 1", "shard_batch"});
      const auto under_autocast = [&] {
        const Autocast narrow(world.device(), at::kBFloat16);
        mixed.blocks[0]->up(batch + world.rank());
      };
      assert_throws(under_autocast, {"rank 1", "shard_batch"});
    }
  }

  TEST_CASE_RANKS("different seeds and unfit meshes are refused before anything changes", 4) {
    const auto mesh = plane_mesh(world);
    torch::manual_seed(world.rank() / 2);
    Network seeded_apart;
    assert_throws([&] { fully_shard(seeded_apart, mesh); }, {"0.up.weight", "one seed"});
    assert_throws([&] { replicate(seeded_apart, mesh); }, {"0.up.weight", "one seed"});
    CHECK_FALSE(is_distributed_tensor(seeded_apart.parameters()[0]));

    manual_seed(0);
    Network network;
    assert_throws([&] { fully_shard(network, ParallelDims{2, 2, 1}.build_mesh(world)); },
                  {"one axis, or two"});
    assert_throws([&] { fully_shard(network, mesh, {.reshard_after_forward = world.rank() == 3}); },
                  {"rank 3", "differ"});
    column_parallel(network, {"*.up"}, mesh["tp"]);
    assert_throws([&] { fully_shard(network, mesh["tp"]); }, {"0.up.weight", "data parallelism"});
    assert_throws([&] { fully_shard(network, line_mesh(world)); }, {"0.up.weight", "same mesh"});
  }

  TEST_CASE_RANKS("with one valid token on a rank and three on another each weighs a quarter", 2) {
    const auto mesh = line_mesh(world);
    const Twins pair(mesh);
    shard_blocks(*pair.model, mesh);
    const auto inputs = torch::randn({6, 5});
    const auto targets = torch::tensor({-100, 2, -100, 0, 4, 1});
    const auto each = F::cross_entropy(pair.reference->forward(inputs), targets,
                                       F::CrossEntropyFuncOptions().reduction(torch::kNone));
    (each.sum() / 4).backward();
    const auto logits_of = [&](const at::Tensor& rows) {
      return pair.model->forward(shard_batch(rows, mesh));
    };
    tessera::cross_entropy(logits_of(inputs), shard_batch(targets, mesh)).backward();
    assert_grads_close(*pair.model, *pair.reference);

    pair.model->zero_grad();
    F::cross_entropy(logits_of(inputs), shard_batch(targets, mesh)).backward();
    assert_grads_close(*pair.model, *pair.reference);

    pair.model->zero_grad();
    for (const int64_t part : {0, 1}) {
      const auto sum = tessera::cross_entropy(logits_of(inputs.chunk(2)[part]),
                                              shard_batch(targets.chunk(2)[part], mesh),
                                              {.reduction = at::Reduction::Sum});
      (sum / 4).backward();
    }
    assert_grads_close(*pair.model, *pair.reference);
  }
}

}  // namespace tessera::testing
