#pragma once

#include <torch/nn/module.h>

namespace tessera {

struct LoraOptions {
  int64_t rank = 8;
  /// The adapter's output is multiplied by alpha / rank. By default that is 2.
  std::optional<double> alpha;
  /// Rank-stabilized LoRA: the factor is alpha / sqrt(rank) instead.
  bool use_rslora = false;
  /// The dropout probability of the adapter's input, in training.
  double dropout = 0;

  bool operator==(const LoraOptions&) const = default;
};

/// Gives each Linear that a pattern names a low-rank adapter, as the modules "lora_A" and "lora_B"
/// inside it, and freezes all other parameters. Patterns are as for `freeze`. The adapter is a
/// hook, so the layer's holder must be a Hooked one, such as `tessera::nn::Linear`. Call this
/// before any plan, whose styles then shard each adapter to fit its layer.
void add_lora(torch::nn::Module& root, const std::vector<std::string>& patterns,
              const LoraOptions& options = {});

/// Freezes the parameters that a pattern names. A pattern matches any consecutive parts of a dotted
/// name, with wildcards in each: "embed_tokens", "layers.[0-3]", "*norm.weight". One that matches
/// nothing is an error.
void freeze(torch::nn::Module& root, const std::vector<std::string>& patterns);

struct Adapter {
  /// What merging adds to the layer's weight, from whole copies of `a` and `b`.
  at::Tensor update(const at::Tensor& whole_a, const at::Tensor& whole_b) const;

  /// The dotted name of its layer.
  std::string name;
  /// [rank, inputs] and [outputs, rank].
  at::Tensor a;
  at::Tensor b;
  LoraOptions options;
};

/// The adapters of `root` and of the modules under it.
std::vector<Adapter> adapters_of(const torch::nn::Module& root);

}  // namespace tessera
