#include <ATen/record_function.h>

#include "support/common.h"
#include "support/training_step.h"

namespace tessera::testing {
namespace {

/// Muon's update of one matrix, in double precision.
at::Tensor orthogonalized(const at::Tensor& direction) {
  const bool is_tall = direction.size(0) > direction.size(1);
  auto wide = (is_tall ? direction.t() : direction).to(at::kDouble);
  wide = wide / (wide.norm() + 1e-7);
  for (const auto& [linear, cubic, quintic] :
       std::vector<std::array<double, 3>>{{4.0848, -6.8946, 2.9270},
                                          {3.9505, -6.3029, 2.6377},
                                          {3.7418, -5.5913, 2.3037},
                                          {2.8769, -3.1427, 1.2046},
                                          {2.8366, -3.0525, 1.2012}}) {
    const auto gram = wide.mm(wide.t());
    wide = linear * wide + (cubic * gram + quintic * gram.mm(gram)).mm(wide);
  }
  return (is_tall ? wide.t() : wide).to(at::kFloat);
}

int64_t count_matrix_products(const std::function<void()>& action) {
  static int64_t products = 0;
  products = 0;
  const auto handle = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& function) -> std::unique_ptr<at::ObserverContext> {
        products += std::string_view(function.name()) == "aten::mm" ? 1 : 0;
        return nullptr;
      }));
  action();
  at::removeCallback(handle);
  return products;
}

void check_muon_is_exact(const World& world, const ParallelDims& dims) {
  INFO(describe(dims));
  const auto config = tiny_motif();
  auto [model, reference] = twins([&] { return models::motif(config); });
  const auto mesh = models::parallelize_motif(*model, world, dims);
  reference->to(world.device());
  optim::Muon optimizer(*model, {.lr = 0.02});
  optim::Muon reference_optimizer(*reference, {.lr = 0.02});
  for (int step = 0; step < 2; ++step) {
    const auto ours = model->named_parameters();
    for (const auto& theirs : reference->named_parameters()) {
      const auto& parameter = ours[theirs.key()];
      theirs->mutable_grad() = torch::randn_like(*theirs);
      parameter.mutable_grad() = at::empty_like(parameter).copy_(theirs->grad());
    }
    for (size_t layer = 0; layer < model->blocks.size(); ++layer) {
      const auto logits = 300 * torch::rand({config.num_attention_heads}).to(world.device());
      reference->blocks[layer]->self_attn->qk_logits = logits;
      model->blocks[layer]->self_attn->qk_logits =
          distribute_tensor(logits, mesh["tp"], {Shard(0)});
    }
    optimizer.step();
    optim::qk_clip(*model);
    reference_optimizer.step();
    optim::qk_clip(*reference);
    assert_params_equal(*model, *reference);
  }
}

}  // namespace

TEST_SUITE("Muon, on any device") {
  TEST_CASE("Muon orthogonalises the momentum of matrices and leaves the rest to AdamW") {
    for (const bool nesterov : {true, false}) {
      auto [model, reference] = twins([] {
        const auto root = std::make_shared<torch::nn::Module>();
        root->register_module("tall", nn::Linear(6, 20));
        root->register_module("wide", nn::Linear(20, 6));
        root->register_module("lm_head", nn::Linear(6, 9));
        return root;
      });
      optim::Muon muon(*model, {.lr = 0.1, .nesterov = nesterov});
      torch::optim::AdamW adamw(
          reference->parameters(),
          torch::optim::AdamWOptions(0.1).betas({0.9, 0.95}).weight_decay(0.1));
      StateDict momenta{{"tall.weight", torch::zeros({20, 6})},
                        {"wide.weight", torch::zeros({6, 20})}};
      for (int step = 0; step < 3; ++step) {
        const auto before = full_state_dict(*model);
        for (const auto& ours : model->named_parameters()) {
          ours->mutable_grad() = torch::randn_like(*ours);
          reference->named_parameters()[ours.key()].mutable_grad() = ours->grad();
        }
        muon.step();
        adamw.step();
        for (const auto& ours : model->named_parameters()) {
          INFO(ours.key());
          if (!momenta.contains(ours.key())) {
            assert_close(*ours, reference->named_parameters()[ours.key()]);
            continue;
          }
          const auto momentum = momenta[ours.key()].mul_(0.95).add_(ours->grad());
          const auto expected =
              orthogonalized(nesterov ? ours->grad() + 0.95 * momentum : momentum);
          const auto update = (0.99 * before.at(ours.key()) - *ours) / (0.02 * std::sqrt(20));
          // Five steps in bf16 against five in double.
          CHECK(((update - expected).norm() / expected.norm()).item<double>() < 0.05);
        }
      }
    }
  }

  TEST_CASE("Muon's AdamW takes fp16 gradients whose squares are too small for fp16") {
    torch::nn::Module module;
    const auto gains = module.register_parameter("gains", torch::ones({3}, at::kHalf));
    gains.mutable_grad() = torch::tensor({0.0, 1e-4, -1e-2}, at::kHalf);
    optim::Muon(module, {.lr = 0.25, .weight_decay = 0}).step();
    assert_close(gains, torch::tensor({1.0, 0.75, 1.25}, at::kHalf), kExact);
  }

  TEST_CASE_RANKS("Muon with QK-clip equals one process bit for bit on every mesh", 2, 3, 4) {
    for (const auto& dims : all_dims(world)) {
      check_muon_is_exact(world, dims);
    }
  }

  TEST_CASE_RANKS("Muon equals one process bit for bit with all three axes", 8) {
    check_muon_is_exact(world, {2, 2, 2});
  }

  TEST_CASE_RANKS("each matrix is orthogonalised once by one owner", 4) {
    const auto mesh = ParallelDims{1, 2, 2}.build_mesh(world);
    auto model = models::llama(tiny_llama());
    models::parallelize(*model, mesh);
    backpropagate(*model, Text::random(37, 4, 5).split_over(mesh));
    optim::Muon optimizer(*model);
    const CollectiveRecorder recorder;
    const int64_t products = count_matrix_products([&] { optimizer.step(); });
    INFO(recorder.to_string());
    CHECK(recorder.collectives().size() == 2);
    CHECK(recorder.count(Collective::AllToAll) == 2);
    // Fourteen matrices are dealt to four ranks, and each takes five steps of three products.
    CHECK(products == (mesh.local_rank("tp") == 0 ? 4 : 3) * 15);
  }

  TEST_CASE_RANKS("QK-clip brings the real logits of every head down to the threshold", 4) {
    const auto mesh = ParallelDims{1, 2, 2}.build_mesh(world);
    for (const int64_t kv_heads : {8, 2}) {
      INFO(kv_heads, " KV heads");
      auto config = tiny_motif();
      config.num_hidden_layers = 1;
      config.num_key_value_heads = kv_heads;
      config.attention_bias = true;
      auto model = twin_models(config).first;
      auto& motif = dynamic_cast<models::DecoderImpl&>(*model);
      models::parallelize(motif, mesh);
      motif.tracks_qk_logits = true;
      const auto text = Text::random(37, 4, 6).split_over(mesh);
      const auto measure = [&] {
        motif.forward(text.tokens);
        return full_tensor(motif.blocks[0]->self_attn->qk_logits);
      };
      const auto before = measure();
      const auto threshold = before.median().item<double>();
      optim::qk_clip(motif, threshold);
      const auto scales = (threshold / before).clamp_max(1).sqrt();
      // With two KV heads, the even query heads share one and the odd ones the other.
      const auto key_scales = kv_heads == 8 ? scales : scales.view({4, 2}).amin(0).repeat({4});
      assert_close(measure(), before * scales * key_scales, kReordered);
      CHECK(scales.min().item<double>() < 0.99);
    }
  }
}

}  // namespace tessera::testing
