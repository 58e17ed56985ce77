#pragma once

#include "support/common.h"

namespace tessera::testing {

/// For fp32 results that differ only in the order of their sums, over a whole model.
inline constexpr Tolerance kReordered{1e-4, 1e-5};

inline std::string describe(const ParallelDims& dims) {
  return fmt::format("mesh {}x{}x{}, cp {}, ep {}", dims.dp_replicate, dims.dp_shard, dims.tp,
                     dims.cp, dims.ep);
}

inline DeviceMesh data_axes(const DeviceMesh& mesh) {
  return ParallelMesh(mesh).batch();
}

/// Tokens and the targets that follow them.
struct Text {
  static Text random(int64_t vocabulary, int64_t batch, int64_t length) {
    const auto all = torch::randint(vocabulary, {batch, length + 1});
    return {all.narrow(1, 0, length).contiguous(), all.narrow(1, 1, length).contiguous()};
  }

  Text to(c10::Device device) const { return {tokens.to(device), targets.to(device)}; }

  Text split_over(const DeviceMesh& mesh) const {
    return {shard_batch(tokens, data_axes(mesh)), shard_batch(targets, data_axes(mesh))};
  }

  at::Tensor tokens;
  at::Tensor targets;
};

inline at::Tensor loss_of(models::LanguageModelImpl& model, const Text& text) {
  const auto [tokens, targets] = text.to(device_of(model));
  return tessera::cross_entropy(model.forward(tokens), targets);
}

/// Runs forward and backward, and returns the loss.
inline at::Tensor backpropagate(models::LanguageModelImpl& model, const Text& text) {
  const auto loss = loss_of(model, text);
  loss.backward();
  return loss.detach();
}

/// Two equal models, whose norms and biases are random too, so that none can be left out unseen.
inline std::pair<models::LanguageModel, models::LanguageModel> twin_models(
    const models::ModelConfig& config) {
  return twins([&] {
    auto model = models::build(config);
    const at::NoGradGuard no_grad;
    for (const auto& parameter : model->parameters()) {
      if (parameter.dim() == 1) {
        parameter.add_(torch::randn_like(parameter), 0.1);
      }
    }
    return model;
  });
}

inline models::MotifConfig tiny_motif() {
  models::MotifConfig config{tiny_llama()};
  config.num_attention_heads = 8;
  config.num_key_value_heads = 4;
  config.head_dim = 4;
  return config;
}

inline int64_t count_in(const CollectiveRecorder& recorder, Collective kind,
                        std::string_view module) {
  return std::ranges::count_if(recorder.collectives(), [&](const CollectiveRecord& record) {
    return record.kind == kind && record.module.starts_with(module);
  });
}

/// The collectives that reduced the gradients of parameters.
inline std::vector<CollectiveRecord> gradient_sums(const CollectiveRecorder& recorder) {
  auto records = recorder.collectives();
  std::erase_if(records, [](const auto& record) { return record.op != "gradient sync"; });
  return records;
}

}  // namespace tessera::testing
