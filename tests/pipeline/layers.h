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

/// For twice as many stages as meshes: they go out along the meshes, and back.
inline Schedule v_shaped(int64_t meshes, int64_t stages, int64_t micro_batches) {
  using enum Schedule::Action::Kind;
  Schedule schedule{.stages = stages, .micro_batches = micro_batches};
  schedule.actions.resize(meshes);
  for (int64_t stage = 0; stage < stages; ++stage) {
    schedule.placement.push_back(std::min(stage, stages - 1 - stage));
  }
  // Each micro-batch runs one action behind the one before it.
  for (int64_t tick = 0; tick < micro_batches + 2 * stages; ++tick) {
    for (int64_t part = 0; part < micro_batches; ++part) {
      if (const int64_t done = tick - part; done >= 0 && done < 2 * stages) {
        const int64_t stage = std::min(done, 2 * stages - 1 - done);
        schedule.actions[schedule.mesh_of(stage)].push_back(
            {done < stages ? Forward : Backward, stage, part});
      }
    }
  }
  return schedule;
}

inline Schedule forward_only(int64_t meshes, int64_t stages, int64_t micro_batches) {
  auto schedule = gpipe(meshes, stages, micro_batches);
  schedule.kinds = {Schedule::Action::Kind::Forward};
  for (auto& actions : schedule.actions) {
    actions.resize(actions.size() / 2);
  }
  return schedule;
}

inline void assert_stage_gradients(const Pipeline& pipeline, const torch::nn::Module& reference) {
  for (const auto& parameter : pipeline.stage().named_parameters()) {
    CAPTURE(parameter.key());
    const auto expected = reference.named_parameters()[parameter.key()].grad();
    CHECK(difference(parameter->grad(), expected, kSums) == "");
  }
}

}  // namespace tessera::testing
