#include "support/common.h"
#include "support/draw.h"

namespace tessera::testing {
namespace {

enum class Slip : uint8_t {
  None,
  Batch,
  Targets,
  Factor,
  Seed,
  ExtraDraw,
  Frozen,
  PlainWrite,
  Rate,
  Clipping
};

/// What the error says of each slip.
const std::map<Slip, std::vector<std::string>> kSlipWords{
    {Slip::Batch, {"differ", "shard_batch"}},     {Slip::Targets, {"differ", "plain"}},
    {Slip::Factor, {"differ", "number"}},         {Slip::Seed, {"seed", "at::Generator"}},
    {Slip::ExtraDraw, {"seed", "at::Generator"}}, {Slip::Frozen, {"frozen", "3.weight"}},
    {Slip::PlainWrite, {"differ", "plain"}},      {Slip::Rate, {"differ", "rates"}},
    {Slip::Clipping, {"differ", "number"}}};

enum class Sharding : uint8_t { Replicated, Fully, ByFeatures };

/// Three steps of training. In the second, this rank makes the slip if it `is_at_fault`.
void train_with_slip(const DeviceMesh& mesh, Sharding sharding, Slip slip, bool is_at_fault) {
  manual_seed(0);
  torch::nn::Sequential model(torch::nn::Linear(6, 8), torch::nn::Tanh(), torch::nn::Dropout(0.2),
                              torch::nn::Linear(8, 6));
  if (sharding == Sharding::ByFeatures) {
    parallelize_module(*model, mesh, {{"0", ColwiseParallel()}, {"3", RowwiseParallel()}});
  } else if (sharding == Sharding::Fully) {
    fully_shard(*model, mesh);
  } else {
    replicate(*model, mesh);
  }
  optim::SGD optimizer(*model);
  const auto weight = model->named_parameters()["3.weight"];
  for (int step = 0; step < 3; ++step) {
    const auto slipped = [&](Slip kind) {
      return is_at_fault && step == 1 && slip == kind ? 1 : 0;
    };
    const auto batch = torch::randn({8, 6});
    batch[5][2] += slipped(Slip::Batch);
    const auto targets = torch::randn({8, 6}) + slipped(Slip::Targets);
    if (slipped(Slip::Seed) != 0) {
      torch::manual_seed(7);
    }
    torch::rand({slipped(Slip::ExtraDraw)});
    weight.requires_grad_(slipped(Slip::Frozen) == 0);
    weight.detach().add_(torch::full({6, 8}, 0.01 * slipped(Slip::PlainWrite)));
    optimizer.learning_rate = 0.1 + slipped(Slip::Rate);

    optimizer.zero_grad();
    const at::Tensor input = sharding == Sharding::ByFeatures ? batch : shard_batch(batch, mesh);
    ((model->forward(input) - targets).square().mean() * (1 + slipped(Slip::Factor))).backward();
    clip_grad_norm(model->parameters(), 1 + slipped(Slip::Clipping));
    optimizer.step();
  }
}

torch::nn::Linear replicated_layer(const DeviceMesh& mesh) {
  torch::nn::Linear layer(4, 4);
  replicate(*layer, mesh);
  layer(torch::ones({2, 4})).sum().backward();
  return layer;
}

}  // namespace

TEST_SUITE("ranks that differ, over gloo too") {
  TEST_CASE_RANKS("whichever rank slips, every rank stops with an error that says how", 2, 3) {
    Draw draw(property_seed());
    for (const auto sharding : {Sharding::Replicated, Sharding::Fully, Sharding::ByFeatures}) {
      CAPTURE(sharding);
      CHECK_NOTHROW(train_with_slip(line_mesh(world), sharding, Slip::None, true));
      for (const auto& entry : kSlipWords) {
        const int64_t culprit = draw.below(world.size());
        INFO("slip ", static_cast<int>(entry.first), " on rank ", culprit);
        assert_throws(
            [&] {
              train_with_slip(line_mesh(world), sharding, entry.first, world.rank() == culprit);
            },
            entry.second);
      }
    }
  }

  TEST_CASE_RANKS("what ranks must share is compared, and what one may do alone is not", 2) {
    const auto mesh = line_mesh(world);
    SUBCASE("a sampler that gives each rank its own rows") {
      torch::data::samplers::DistributedRandomSampler sampler(8, world.size(), world.rank());
      const auto indices = sampler.next(4).value();
      const auto rows = torch::tensor(std::vector<int64_t>(indices.begin(), indices.end()));
      assert_throws([&] { shard_batch(rows, mesh).sum(); }, {"differ", "sampler"});
    }
    SUBCASE("a backward pass that needs no collective") {
      auto layer = replicated_layer(mesh);
      const auto own = torch::full({2, 4}, static_cast<double>(world.rank()));
      assert_throws([&] { layer(own).sum().backward(); }, {"differs", "plain tensor"});
    }
    SUBCASE("a write to a replica's local part") {
      auto layer = replicated_layer(mesh);
      local_part(layer->bias.detach()).fill_(world.rank());
      assert_throws([&] { layer(torch::ones({2, 4})).sum().backward(); }, {"bias", "differs"});
    }
    SUBCASE("such a write between an optimizer's steps") {
      auto layer = replicated_layer(mesh);
      torch::optim::SGD(layer->parameters(), 0.1).step();
      local_part(layer->bias.detach()).add_(world.rank());
      assert_throws([&] { layer(torch::ones({2, 4})).sum().backward(); }, {"bias", "differs"});
    }
    SUBCASE("targets that meet a gathered output") {
      const auto output =
          full_tensor(replicated_layer(mesh)(shard_batch(torch::ones({2, 4}), mesh)));
      assert_throws([&] { (output - world.rank()).square().sum().backward(); },
                    {"full_tensor", "differs"});
    }
    SUBCASE("dropout that one rank has turned off") {
      const auto rows = shard_batch(torch::ones({2, 4}), mesh);
      assert_throws([&] { at::dropout(rows, 0.5, world.rank() == 1).sum(); },
                    {"differ", "eval mode"});
    }
    SUBCASE("a rank's own number, once it reaches more than a log") {
      const auto rows = shard_batch(torch::ones({2, 4}), mesh);
      const auto rate = rows.sum() / (1.0 + static_cast<double>(world.rank()));
      CHECK(rows.sum().item<float>() == rate.item<float>() * (1 + world.rank()));
      assert_throws([&] { (rows * rate.sqrt()).sum(); }, {"number", "differs"});
    }
    SUBCASE("noise that each rank would repeat") {
      const auto noisy = [](const Tensors& parts) { return Tensors{torch::rand_like(parts[0])}; };
      assert_throws([&] { local_map(noisy, {torch::ones({4})}, mesh, {{Shard(0)}}, {{Shard(0)}}); },
                    {"random"});
    }
    SUBCASE("a state dict") {
      auto layer = replicated_layer(mesh);
      auto state = full_state_dict(*layer);
      state["bias"] += world.rank();
      assert_throws([&] { load_full_state_dict(*layer, state); }, {"differs"});
    }
    SUBCASE("a log on one rank, and augmentation with a generator of its own") {
      auto layer = replicated_layer(mesh);
      auto own = at::detail::createCPUGenerator(world.rank());
      for (int step = 0; step < 2; ++step) {
        const auto rows =
            DistributedTensor::from_local(torch::randn({2, 4}, own), mesh, {Shard(0)});
        const auto loss = at::dropout(layer(rows), 0.5, true).sum();
        if (world.rank() == 0) {
          const CollectiveRecorder recorder;
          CHECK(std::isfinite((loss / 3).exp().log1p().item<float>()));
          CHECK(recorder.collectives().empty());
        }
        CHECK_NOTHROW(loss.backward());
      }
    }
  }
}

}  // namespace tessera::testing
