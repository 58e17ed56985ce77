#pragma once

#include "support/common.h"

namespace tessera::testing {

/// Two layers with any function between them, in holders of the given kind.
template <typename Linear>
struct TwoLayers : torch::nn::Module {
  TwoLayers(int64_t inputs, int64_t hidden, int64_t outputs, bool bias = true)
      : up(register_module("up", Linear(torch::nn::LinearOptions(inputs, hidden).bias(bias)))),
        down(register_module("down",
                             Linear(torch::nn::LinearOptions(hidden, outputs).bias(bias)))) {}

  at::Tensor forward(const at::Tensor& input) { return down(between(up(input))); }

  Linear up;
  Linear down;
  std::function<at::Tensor(const at::Tensor&)> between = [](const at::Tensor& hidden) {
    return at::gelu(hidden, "tanh");
  };
};

using Mlp = Hooked<TwoLayers<nn::Linear>>;

inline ParallelPlan column_then_row() {
  return {{"up", ColwiseParallel()}, {"down", RowwiseParallel()}};
}

/// The collectives of one forward pass and of its backward pass.
struct Traffic {
  std::string forward;
  std::string backward;
};

inline std::string kinds_in(const CollectiveRecorder& recorder) {
  std::vector<std::string> kinds;
  for (const auto& record : recorder.collectives()) {
    kinds.push_back(to_string(record.kind));
  }
  return fmt::format("{}", fmt::join(kinds, " "));
}

/// Compares the output and every gradient, that of a floating input too.
template <typename Holder>
Traffic check_against(Holder& model, Holder& reference, const at::Tensor& input) {
  constexpr Tolerance kTolerance{1e-5, 1e-5};
  const auto ours = input.to(device_of(*model)).clone().requires_grad_(input.is_floating_point());
  const auto theirs = input.clone().requires_grad_(input.is_floating_point());
  const auto expected = reference(theirs);
  const auto upstream = counting(expected.sizes()).sin();
  expected.backward(upstream);
  CollectiveRecorder recorder;
  const auto output = model(ours);
  Traffic traffic{kinds_in(recorder)};
  recorder.clear();
  output.backward(upstream.to(output.device()));
  traffic.backward = kinds_in(recorder);
  assert_close(output, expected, kTolerance);
  assert_grads_close(*model, *reference, kTolerance);
  if (input.is_floating_point()) {
    assert_close(ours.grad(), theirs.grad(), kTolerance);
  }
  return traffic;
}

}  // namespace tessera::testing
