#include <tessera/runtime/support/memory_meter.h>

#include "support/common.h"
#include "support/training_step.h"

namespace tessera::testing {
namespace {

/// Fills every parameter, and returns the bytes of this rank's parts.
int64_t bytes_of_parts(const torch::nn::Module& module) {
  int64_t bytes = 0;
  for (const auto& parameter : module.parameters()) {
    bytes += static_cast<int64_t>(local_part(parameter).nbytes());
  }
  return bytes;
}

}  // namespace

TEST_SUITE("deferred construction") {
  TEST_CASE_RANKS("building stock layers holds the shard and one tensor at most", 4) {
    const auto mesh = line_mesh(world);
    const auto build = [&] {
      manual_seed(3);
      const DeferredInit deferred(mesh);
      const auto layers = std::make_shared<torch::nn::Module>();
      for (int index = 0; index < 12; ++index) {
        layers->register_module(std::to_string(index), torch::nn::Linear(100, 100));
      }
      return layers;
    };
    const int64_t one_tensor = 100 * 100 * 4;
    detail::MemoryMeter bytes;
    const auto sharded = build();
    column_parallel(*sharded, {"*"}, mesh);
    const int64_t shard = bytes_of_parts(*sharded);
    CHECK(shard == 12 * 25 * 101 * 4);
    CHECK(bytes.peak() >= shard);
    CHECK(bytes.peak() <= shard + one_tensor);

    const auto whole = build();
    assert_params_equal(*sharded, *whole);
    // LibTorch draws these weights uniformly from -0.1 to 0.1.
    const auto weight = full_tensor(sharded->parameters()[0]);
    CHECK(weight.abs().max().item<double>() == doctest::Approx(0.1).epsilon(1e-3));
    CHECK_FALSE(weight.equal(full_tensor(sharded->parameters()[2])));
  }

  TEST_CASE_RANKS("the layers that a stock encoder clones are deferred too", 2) {
    const auto build = [&] {
      manual_seed(3);
      const DeferredInit deferred(line_mesh(world));
      return torch::nn::TransformerEncoder(torch::nn::TransformerEncoderOptions(
          torch::nn::TransformerEncoderLayerOptions(128, 2).dim_feedforward(128), 6));
    };
    const detail::MemoryMeter bytes;
    const auto encoder = build();
    CHECK(bytes.now() < 128 * 128 * 4 * 2);
    fully_shard(*encoder.ptr(), line_mesh(world));
    const auto weights = encoder->named_parameters();
    const auto first = full_tensor(weights["layers.0.linear1.weight"]);
    CHECK(first.std().item<double>() > 0.01);
    assert_close(weights["layers.5.linear1.weight"], first, kExact);
    assert_params_equal(*encoder, *build());
  }

  TEST_CASE_RANKS("a later initialiser counts, through data() and after a plan", 2) {
    const auto mesh = line_mesh(world);
    const DeferredInit deferred(mesh);
    torch::nn::Linear first(128, 128);
    first->weight.data().fill_(2);
    assert_close(first->weight, torch::tensor(2.0).expand({128, 128}), kExact);
    torch::nn::Linear second(128, 128);
    fully_shard(*second, mesh);
    torch::nn::init::constant_(second->weight, 3);
    CHECK(placements_of(second->weight) == Placements{Shard(0)});
    assert_close(second->weight, torch::tensor(3.0).expand({128, 128}), kExact);
  }

  TEST_CASE_RANKS("a Llama built without memory is the one built whole on every mesh", 4) {
    const models::LlamaConfig config{.vocab_size = 128,
                                     .hidden_size = 64,
                                     .intermediate_size = 128,
                                     .num_hidden_layers = 3,
                                     .tie_word_embeddings = true};
    manual_seed(3);
    auto reference = models::llama(config);
    // Positions this far out would be wrong in a table that was left empty, or cast down.
    const auto positions = torch::arange(2000, 2006).unsqueeze(0);
    const auto tokens = Text::random(config.vocab_size, 1, 6).tokens;
    for (const auto& dims : all_dims(world)) {
      INFO(describe(dims));
      const auto mesh = dims.build_mesh(world);
      manual_seed(3);
      detail::MemoryMeter bytes;
      auto model = [&] {
        const DeferredInit deferred(mesh);
        return models::llama(config);
      }();
      models::parallelize(*model, mesh);
      const int64_t shard = bytes_of_parts(*model);
      CHECK(bytes.peak() <= shard + 128 * 64 * 4);
      assert_params_equal(*model, *reference);
      assert_close(model(tokens, at::Tensor(), positions),
                   reference(tokens, at::Tensor(), positions));
    }
  }
}

}  // namespace tessera::testing
