#include "fsdp/network.h"
#include "support/common.h"

namespace tessera::testing {

TEST_SUITE("fully_shard, on any device and over gloo too") {
  TEST_CASE_RANKS("sharded and hybrid and replicated training equal one process", 1, 3, 4) {
    for (const auto& dims : all_dims(world)) {
      INFO(describe(dims));
      const auto mesh = dims.build_mesh(world);
      const Twins pair(data_axes(mesh));
      parallelize_module(*pair.model, mesh["tp"],
                         {{"*.up", ColwiseParallel()}, {"*.down", RowwiseParallel()}});
      if (dims.dp_shard > 1) {
        shard_blocks(*pair.model, pair.mesh);
      } else {
        replicate(*pair.model, pair.mesh, {.bucket_bytes = 200});
      }
      pair.train();
    }
  }

  TEST_CASE_RANKS("a unit takes one all-gather a pass and one reduce-scatter a step", 2) {
    for (const bool reshards : {true, false}) {
      INFO("reshard after forward: ", reshards);
      const Twins pair(line_mesh(world));
      shard_blocks(*pair.model, pair.mesh, {.reshard_after_forward = reshards});
      for (int step = 0; step < 3; ++step) {
        Tensors hidden{shard_batch(torch::randn({4, 5}), pair.mesh)};
        CollectiveRecorder recorder;
        for (const auto& block : pair.model->blocks) {
          // From the second step on, a block's gather starts before the block does.
          const auto started = std::ssize(hidden) - (step > 0 && hidden.size() > 1 ? 0 : 1);
          CHECK(recorder.count(Collective::AllGather) == started);
          hidden.push_back(block->forward(hidden.back()));
        }
        CHECK(recorder.collectives().size() == 4);
        int64_t reduced_before_first_block = 0;
        hidden[1].register_hook([&](const at::Tensor& /*gradient*/) {
          reduced_before_first_block = recorder.count(Collective::ReduceScatter);
        });
        const auto loss = hidden.back().square().mean();
        recorder.clear();
        loss.backward();
        INFO(recorder.to_string());
        // The last two units are still gathered from the forward pass.
        CHECK(recorder.count(Collective::AllGather) == (reshards ? 2 : 0));
        CHECK(recorder.count(Collective::ReduceScatter) == 4);
        CHECK(recorder.count(Collective::AllReduce) == 0);
        CHECK(reduced_before_first_block == 3);
      }
    }
  }

  TEST_CASE_RANKS("replicate sums buckets while backward runs", 2) {
    const Twins pair(line_mesh(world));
    const int64_t block_bytes = (2 * 5 * 7 + 5 + 7) * 4;
    replicate(*pair.model, pair.mesh, {.bucket_bytes = 2 * block_bytes});
    const CollectiveRecorder recorder;
    size_t summed_halfway = 0;
    pair.backward([&](Network& network, at::Tensor hidden) {
      for (const auto& block : network.blocks) {
        hidden = block->forward(hidden);
        if (block == pair.model->blocks[1]) {
          hidden.register_hook([&](const at::Tensor& /*gradient*/) {
            summed_halfway = gradient_sums(recorder).size();
          });
        }
      }
      return hidden;
    });
    CHECK(summed_halfway == 1);
    CHECK(gradient_sums(recorder).size() == 2);
    for (const auto& record : gradient_sums(recorder)) {
      CHECK(record.kind == Collective::AllReduce);
      CHECK(record.bytes == 2 * block_bytes);
    }
    pair.update();
  }

  TEST_CASE_RANKS("accumulation without sync reduces once at its end", 4) {
    for (const auto& dims : std::vector<ParallelDims>{{1, 4, 1}, {2, 2, 1}, {4, 1, 1}}) {
      INFO(describe(dims));
      const Twins pair(data_axes(dims.build_mesh(world)));
      shard_blocks(*pair.model, pair.mesh);
      // These gradients are reduced already, and the next are added to them.
      pair.backward();
      const CollectiveRecorder recorder;
      {
        const NoGradientSync no_sync;
        pair.backward();
        pair.backward();
      }
      CHECK(gradient_sums(recorder).empty());
      assert_close(pair.model->parameters()[0].grad(), pair.reference->parameters()[0].grad());
      pair.backward();
      CHECK(gradient_sums(recorder).size() == (dims.dp_shard == 2 ? 8U : 4U));
      pair.update();
    }
  }

  TEST_CASE_RANKS("unshard keeps a unit gathered and current until reshard", 2) {
    const Twins pair(line_mesh(world));
    const auto units = shard_blocks(*pair.model, pair.mesh);
    const auto gathers_in = [](const std::function<void()>& action) {
      const CollectiveRecorder recorder;
      action();
      return recorder.count(Collective::AllGather);
    };
    const auto backward = [&] { pair.backward(); };
    CHECK(gathers_in([&] { std::ranges::for_each(units, &ShardedUnit::unshard); }) == 4);
    CHECK(gathers_in(backward) == 0);
    CHECK(gathers_in(backward) == 0);
    pair.update();
    CHECK(gathers_in(backward) == 4);
    std::ranges::for_each(units, &ShardedUnit::reshard);
    CHECK(gathers_in(backward) == 6);
    pair.update();
  }

  TEST_CASE_RANKS("the shard dim can be chosen and parameters can be ignored", 2) {
    const Twins pair(line_mesh(world));
    const auto& block = *pair.model->blocks[0];
    assert_throws(
        [&] { fully_shard(*pair.model, pair.mesh, {.shard_dim = [](const auto&) { return 1; }}); },
        {"fully_shard: 0.up.bias", "Shard(1)"});
    CHECK_FALSE(is_distributed_tensor(block.up->weight));
    shard_blocks(*pair.model, pair.mesh,
                 {.shard_dim = [](const at::Tensor& parameter) { return parameter.dim() - 1; },
                  .ignored = {block.down->weight}});
    CHECK(local_part(block.up->weight).sizes() == at::IntArrayRef({7, 3 - world.rank()}));
    CHECK(local_part(block.down->weight).sizes() == at::IntArrayRef({5, 7}));
    pair.train();
  }
}

TEST_SUITE("mixed precision, on any device") {
  TEST_CASE_RANKS("gathers are narrow while masters and every gradient sum are fp32", 4) {
    const auto mesh = ParallelDims{1, 2, 2}.build_mesh(world);
    for (const auto dtype : {at::kBFloat16, at::kHalf}) {
      INFO(dtype);
      auto [model, reference] = twin_models(tiny_llama());
      models::parallelize(*model, mesh);
      reference->to(world.device());
      const auto text = Text::random(37, 4, 6);
      const auto backward = [&](models::LanguageModel& network, const Text& batch) {
        const StrictMode strict;
        network->zero_grad();
        std::optional<Autocast> autocast(std::in_place, world.device(), dtype);
        const auto loss = loss_of(*network, batch);
        autocast.reset();
        loss.backward();
        return loss;
      };
      backward(model, text.split_over(mesh));
      const CollectiveRecorder recorder;
      const auto loss = backward(model, text.split_over(mesh));
      for (const auto& parameter : model->parameters()) {
        CHECK((parameter.grad().scalar_type() == at::kFloat));
      }
      // What is left to this rank's dp_shard group once tp has cut the matrices.
      const int64_t block_matrices = (2 * 16 * 16 + 2 * 8 * 16 + 3 * 22 * 16) / 2;
      const int64_t tables = (19 - mesh.local_rank("tp")) * 2 * 16;
      const int64_t norms = 5 * 16;
      std::map<std::string, int64_t> summed;
      for (const auto& record : gradient_sums(recorder)) {
        summed[record.axis] += record.bytes;
      }
      INFO(recorder.to_string());
      CHECK(summed["dp_shard"] == 4 * (2 * block_matrices + tables + norms));
      CHECK(summed["tp"] == 4 * norms / 2);
      const auto gathers_a_narrow_block = [&](const CollectiveRecord& record) {
        return record.op == "fully_shard" && record.bytes == 2 * block_matrices + 4 * 2 * 16;
      };
      CHECK(std::ranges::count_if(recorder.collectives(), gathers_a_narrow_block) == 3);
      const double rounding = dtype == at::kHalf ? 0x1p-10 : 0x1p-7;
      assert_close(loss, backward(reference, text), {rounding, 0});
      assert_grads_close(*model, *reference, {0, 2 * rounding});
      // A pass in full precision must not be served the narrow copies.
      assert_close(loss_of(*model, text.split_over(mesh)), loss_of(*reference, text));
    }
  }
}

}  // namespace tessera::testing
