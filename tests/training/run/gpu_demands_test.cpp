// What CUDA's kernels and streams demand, and the CPU's do not.

#include <c10/core/StreamGuard.h>

#include <tessera/runtime/job/rank_variables.h>

#include "support/training_step.h"

namespace tessera::testing {

TEST_SUITE("what differs in CUDA's demands, on any device") {
  TEST_CASE_RANKS("fused attention takes shards in any order in memory, at any offset", 2) {
    const auto mesh = line_mesh(world);
    const auto mask = counting({1, 1, 5, 5}).remainder(3).gt(0);
    for (const int64_t offset : {0, 1}) {
      const auto attend_to = [&](const at::Tensor& all, const at::Tensor& visible) {
        const auto part = all.narrow(3, offset, 8);
        // In half precision and with a mask, CUDA takes its efficient kernel.
        const auto output =
            at::scaled_dot_product_attention(part.contiguous(), part, part, visible);
        backward_from(output);
        return output;
      };
      const auto values = torch::randn({2, 2, 5, 16}).to(at::kHalf).requires_grad_();
      const auto rows = shard_batch(values.detach(), mesh).requires_grad_();
      const Tolerance half{1e-2, 1e-2};
      assert_close(attend_to(rows, mask.to(world.device())), attend_to(values, mask), half);
      assert_close(rows.grad(), values.grad(), half);
    }
  }

  TEST_CASE_RANKS("values that are twice as wide as the keys take a fused kernel on a GPU", 2) {
    const auto keys = torch::randn({2, 5, 2, 8});
    const auto values = torch::randn({2, 5, 2, 16}).requires_grad_();
    const auto rows = shard_batch(values.detach(), line_mesh(world)).requires_grad_();
    const auto sharded_keys = shard_batch(keys, line_mesh(world));
    const auto output = attend(sharded_keys, sharded_keys, rows, {});
    const auto expected = attend(keys, keys, values, {});
    CHECK((output.grad_fn()->name() == expected.grad_fn()->name()) == world.device().is_cpu());
    backward_from(output);
    backward_from(expected);
    assert_close(output, expected, kReordered);
    assert_close(rows.grad(), values.grad(), kReordered);
  }

  TEST_CASE_RANKS("Adam steps where an empty shard and its gradient differ in strides", 2) {
    auto [model, reference] = twins([] {
      auto module = std::make_shared<torch::nn::Module>();
      module->register_parameter("weight", torch::randn({1, 3, 4}));
      return module;
    });
    fully_shard(*model, line_mesh(world));
    const auto gradient = counting({1, 4, 3}) - 5.5;
    model->parameters()[0].mutable_grad() =
        distribute_tensor(gradient.to(world.device()), line_mesh(world), {Shard(0)})
            .transpose(1, 2);
    reference->parameters()[0].mutable_grad() = gradient.transpose(1, 2);
    optim::AdamW optimizer(*model);
    optimizer.step();
    optim::AdamW(*reference).step();
    assert_params_equal(*model, *reference, kReordered);
    CHECK(optimizer.state_dict().at("weight.step").item<float>() == 1);
  }

  TEST_CASE_RANKS("under bf16 an embedding table and its rows travel in bf16", 2) {
    for (const auto& dims : {ParallelDims{.dp_shard = 2}, ParallelDims{.tp = 2}}) {
      const auto config = tiny_llama();
      auto [model, reference] = twin_models(config);
      const auto mesh = dims.build_mesh(world);
      models::parallelize(*model, mesh);
      reference->to(world.device());
      const auto text = Text::random(config.vocab_size, 2, 6);
      const auto tokens = text.split_over(mesh).tokens;
      const auto bytes_under = [&](at::ScalarType dtype) {
        const Autocast autocast(world.device(), dtype);
        const CollectiveRecorder recorder;
        const auto rows = model->embed(tokens);
        const int64_t bytes = recorder.collectives().at(0).bytes;
        CHECK((rows.scalar_type() == dtype));
        assert_close(rows, reference->embed(text.tokens.to(world.device())), kExact);
        rows.backward(at::ones_like(rows));
        return bytes;
      };
      const int64_t narrow = bytes_under(at::kBFloat16);
      // A unit takes the stored dtype from the first use that needs it on.
      bytes_under(at::kFloat);
      const int64_t rounded = dims.tp > 1 ? 2 * 6 : config.vocab_size;
      CHECK(bytes_under(at::kFloat) - narrow == 2 * rounded * config.hidden_size);
    }
  }
}

TEST_SUITE("what differs on a GPU alone, on any device but the CPU" *
           doctest::skip(detail::environment_variable("TESSERA_TEST_DEVICE") != "cuda")) {
  TEST_CASE_RANKS("a gradient that changes streams is refused, and the error says so", 1) {
    const auto rows = shard_batch(counting({4, 3}), line_mesh(world)).requires_grad_();
    const auto doubled = [&] {
      const c10::StreamGuard aside(
          c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(world.device()));
      return rows * 2;
    }();
    assert_throws([&] { doubled.square().sum().backward(); }, {"CUDA streams", "on one stream"});
  }

  TEST_CASE_RANKS("a World shortens the sleep of NCCL's watchdog", 1) {
    REQUIRE(world.device().is_cuda());
    CHECK(std::getenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC") != nullptr);
  }
}

}  // namespace tessera::testing
