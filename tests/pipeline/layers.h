#pragma once

#include "support/common.h"

namespace tessera::testing {

inline constexpr Tolerance kSums{1e-4, 1e-6};

/// Linear layers "0", "2", "4" and "6", with an in-place activation between them.
inline torch::nn::Sequential stack_of_layers() {
  torch::nn::Sequential model;
  for (int layer = 0; layer < 4; ++layer) {
    model->push_back(torch::nn::Linear(6, 6));
    model->push_back(torch::nn::LeakyReLU(torch::nn::LeakyReLUOptions().inplace(true)));
  }
  return model;
}

inline at::Tensor squared_error(const at::Tensor& output, const at::Tensor& targets) {
  return (output - targets).square().sum();
}

inline void assert_stage_gradients(const Pipeline& pipeline, const torch::nn::Module& reference) {
  for (const auto& parameter : pipeline.stage().named_parameters()) {
    CAPTURE(parameter.key());
    const auto expected = reference.named_parameters()[parameter.key()].grad();
    CHECK(difference(parameter->grad(), expected, kSums) == "");
  }
}

}  // namespace tessera::testing
