#include "support/common.h"

namespace tessera::testing {
namespace {

torch::nn::Sequential two_layers() {
  return torch::nn::Sequential(torch::nn::Linear(6, 8), torch::nn::Tanh(), torch::nn::Linear(8, 6));
}

void check_same_gradients(torch::nn::Sequential& model, torch::nn::Sequential& reference,
                          const DeviceMesh& mesh) {
  const auto batch = counting({4, 6}).sin().to(reference->parameters()[0].dtype());
  model->zero_grad();
  reference->zero_grad();
  model->forward(at::Tensor(shard_batch(batch, mesh))).square().sum().backward();
  reference->forward(batch).square().sum().backward();
  assert_grads_close(*model, *reference, {1e-4, 1e-5});
}

}  // namespace

TEST_CASE_RANKS("parameters stay as they were sharded", 2) {
  const auto mesh = line_mesh(world);
  auto [model, reference] = twins(two_layers);
  SUBCASE("through LibTorch's utilities") {
    namespace utils = torch::nn::utils;
    fully_shard(*model, mesh);
    for (auto* each : {&model, &reference}) {
      const auto parameters = (*each)->parameters();
      utils::vector_to_parameters(utils::parameters_to_vector(parameters).detach() * 2, parameters);
      (*each)->to(at::kDouble);
    }
    for (const auto& parameter : model->parameters()) {
      CHECK(placements_of(parameter) == Placements{Shard(0)});
    }
    check_same_gradients(model, reference, mesh);
    torch::optim::SGD(model->parameters(), 0.1).step();
    const at::Tensor batch = shard_batch(torch::ones({4, 6}, at::kDouble), mesh);
    const CollectiveRecorder recorder;
    model->forward(batch);
    CHECK(recorder.collectives().size() == 1);
  }
  SUBCASE("and a gathered unit sees a write through a raw pointer") {
    fully_shard(*model, mesh).unshard();
    for (int round = 0; round < 2; ++round) {
      const auto part = local_part(model->parameters()[0]);
      std::fill_n(part.data_ptr<float>(), part.numel(), round);
      reference->parameters()[0].detach().fill_(round);
      check_same_gradients(model, reference, mesh);
    }
  }
  SUBCASE("by a plan, if fully_shard ignores them") {
    parallelize_module(*model[0], mesh, {{"", ColwiseParallel()}});
    fully_shard(*model, mesh, {.ignored = model[0]->parameters()});
    check_same_gradients(model, reference, mesh);
  }
  SUBCASE("in a bag of embeddings") {
    using Options = torch::nn::EmbeddingBagOptions;
    for (const auto& mode :
         std::vector<torch::nn::EmbeddingBagMode>{torch::kSum, torch::kMean, torch::kMax}) {
      auto [bag, whole] = twins(
          [&] { return torch::nn::EmbeddingBag(Options(4001, 8).mode(mode).padding_idx(7)); });
      parallelize_module(*bag, mesh, {{"", RowwiseParallel()}});
      const auto words = torch::tensor({4000, 7, 3, 2000, 2001, 3, 7});
      const auto starts = torch::tensor({0, 3, 3, 6});
      const CollectiveRecorder recorder;
      const auto output = bag(words, starts);
      backward_from(output);
      for (const auto& collective : recorder.collectives()) {
        CHECK(collective.bytes < 1000);
      }
      const auto expected = whole(words, starts);
      backward_from(expected);
      assert_close(output, expected);
      assert_grads_close(*bag, *whole);
    }
  }
}

}  // namespace tessera::testing
