#include "support/training_step.h"

namespace tessera::testing {
namespace {

using Parallelize = std::function<void(torch::nn::Module&)>;

/// Returns the ops that had to gather activations.
template <typename Make>
std::vector<std::string> check_recurrence(Make make, const DeviceMesh& mesh, int64_t batch,
                                          const Parallelize& parallelize) {
  auto [model, reference] = twins(make);
  parallelize(*model);
  const auto sequences = torch::randn({batch, 5, 3});
  const auto outputs_of = [](auto& module, const at::Tensor& inputs) {
    const auto [outputs, state] = module(inputs);
    // The second call starts from a state that is distributed, and that needs a gradient.
    return outputs + std::get<0>(module(inputs.flip(1), state));
  };
  const CollectiveRecorder recorder;
  const auto outputs = outputs_of(model, shard_batch(sequences, mesh));
  backward_from(outputs);
  auto unplanned = recorder.unplanned();
  const auto expected = outputs_of(reference, sequences);
  backward_from(expected);
  assert_close(outputs, expected, kReordered);
  assert_grads_close(*model, *reference, kReordered);
  return unplanned;
}

}  // namespace

TEST_SUITE_BEGIN("recurrent modules");

TEST_CASE_RANKS("an LSTM or a GRU runs on each rank's own sequences", 2, 4) {
  using namespace torch::nn;
  const auto mesh = plane_mesh(world);
  const auto lstm = [] {
    return LSTM(LSTMOptions(3, 4).num_layers(2).bidirectional(true).batch_first(true));
  };
  const auto gru = [] { return GRU(GRUOptions(3, 4).batch_first(true)); };
  for (const auto& parallelize : std::vector<Parallelize>{
           [](auto& /*module*/) {}, [&](auto& module) { replicate(module, mesh); },
           [&](auto& module) { fully_shard(module, mesh); }}) {
    CHECK(check_recurrence(lstm, mesh, 7, parallelize).empty());
    CHECK(check_recurrence(gru, mesh, 7, parallelize).empty());
    // One sequence leaves ranks with none, which the fused kernels do not take.
    check_recurrence(lstm, mesh, 1, parallelize);
  }
}

TEST_SUITE_END();

}  // namespace tessera::testing
