#include <ATen/record_function.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

namespace stock = torch::nn;

/// Trains one twin on a batch that `mesh` splits, and the other in one process.
template <typename Make, typename Loss>
void check_training(Make make, Loss loss_of, const at::Tensor& batch, const at::Tensor& targets,
                    const DeviceMesh& mesh) {
  constexpr Tolerance kRounding{1e-7, 1e-9};
  auto [model, reference] = twins(make);
  model->to(at::kDouble);
  reference->to(at::kDouble);
  const auto train = [&](auto& module, const at::Tensor& inputs, const at::Tensor& labels) {
    torch::optim::SGD optimizer(module->parameters(), torch::optim::SGDOptions(0.05).momentum(0.9));
    Tensors losses;
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      losses.push_back(loss_of(module, inputs, labels));
      losses.back().backward();
      optimizer.step();
    }
    module->eval();
    const c10::InferenceMode inference;
    losses.push_back(loss_of(module, inputs, labels));
    return at::stack(losses);
  };
  const auto expected = train(reference, batch, targets);
  CHECK(expected[2].template item<double>() < expected[0].template item<double>());
  const CollectiveRecorder recorder;
  const auto losses = train(model, shard_batch(batch, mesh), shard_batch(targets, mesh));
  // The batch was never gathered, so each rank did only its share.
  CHECK_EQ(recorder.count(Collective::AllGather) + recorder.count(Collective::AllToAll), 0);
  CHECK_EQ(fmt::format("{}", recorder.fallbacks()), std::string("[]"));
  assert_close(losses, expected, kRounding);
  assert_params_equal(*model, *reference, kRounding);
  for (const auto& buffer : reference->named_buffers()) {
    assert_close(model->named_buffers()[buffer.key()], buffer.value(), kRounding);
  }
}

}  // namespace

TEST_SUITE_BEGIN("stock modules");

TEST_CASE_RANKS("a convolutional net with batch norm trains on a sharded batch", 2, 4) {
  const auto make = [] {
    return stock::Sequential(stock::Conv2d(stock::Conv2dOptions(3, 4, 3).padding(1)),
                             stock::BatchNorm2d(4), stock::ReLU(), stock::MaxPool2d(2),
                             stock::Conv2d(4, 6, 3), stock::BatchNorm2d(6), stock::GELU(),
                             stock::AdaptiveAvgPool2d(1), stock::Flatten(), stock::Linear(6, 3));
  };
  const auto loss = [](stock::Sequential& net, const at::Tensor& images,
                       const at::Tensor& classes) {
    return F::cross_entropy(net->forward(images), classes);
  };
  // Five images leave the last of four ranks with none.
  const auto images = at::randn({5, 3, 8, 8}, at::kDouble);
  const auto classes = at::randint(3, {5}, at::kLong);
  check_training(make, loss, images, classes, line_mesh(world));
}

TEST_CASE_RANKS("a TransformerEncoder trains on a sharded batch", 2, 4) {
  const auto make = [] {
    const auto layer = stock::TransformerEncoderLayerOptions(8, 2).dim_feedforward(12).dropout(0);
    return stock::TransformerEncoder(stock::TransformerEncoderOptions(layer, 2));
  };
  const auto loss = [](stock::TransformerEncoder& encoder, const at::Tensor& inputs,
                       const at::Tensor& targets) {
    const auto causal = at::full({3, 3}, -INFINITY, at::kDouble).triu(1);
    return F::mse_loss(encoder(inputs.transpose(0, 1), causal).transpose(0, 1), targets);
  };
  const auto inputs = at::randn({5, 3, 8}, at::kDouble);
  const auto targets = at::randn({5, 3, 8}, at::kDouble);
  check_training(make, loss, inputs, targets, line_mesh(world));
}

TEST_SUITE_END();

TEST_CASE_RANKS("cuDNN is off while LibTorch chooses kernels for distributed tensors", 2) {
  static std::vector<bool> was_enabled;
  at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        if (const std::string_view name = call.name(); name == "aten::_batch_norm_impl_index" ||
                                                       name == "aten::tanh" ||
                                                       name == "aten::tanh_") {
          was_enabled.push_back(at::globalContext().userEnabledCuDNN());
        }
        return nullptr;
      }));
  const auto plain = counting({2, 3, 4});
  const auto whole = distribute_tensor(plain, line_mesh(world), {Replicate()});
  torch::nn::BatchNorm1d norm(3);
  norm->eval();
  torch::nn::GRU recurrent(4, 2);
  for (const bool infers : {false, true}) {
    const c10::InferenceMode mode(infers);
    for (const auto& input : Tensors{whole, plain}) {
      norm(input);
      const auto in_norm = std::exchange(was_enabled, {});
      recurrent(input);
      for (const auto& seen : {in_norm, std::exchange(was_enabled, {})}) {
        REQUIRE(!seen.empty());
        CHECK(std::ranges::count(seen, is_distributed_tensor(input)) == 0);
      }
    }
  }
}

}  // namespace tessera::testing
