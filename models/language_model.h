#pragma once

#include <tessera/models/config.h>
#include <tessera/models/rope.h>
#include <tessera/pipeline/chain.h>
#include <tessera/plans/module.h>

namespace tessera::models {

/// What Llama, Motif and GPT-2 have in common. They are one-process code, and their parameters have
/// Hugging Face's names.
class LanguageModelImpl : public torch::nn::Module {
 public:
  /// Logits [batch, length, vocabulary] from `tokens` [batch, length]. The other two have that
  /// shape too, and `attention_mask` is zero at padding.
  at::Tensor forward(const at::Tensor& tokens, const at::Tensor& attention_mask = {},
                     const at::Tensor& position_ids = {});
  /// The same from the embeddings of the tokens, [batch, length, width].
  at::Tensor forward_embeddings(const at::Tensor& embeddings, const at::Tensor& attention_mask = {},
                                const at::Tensor& position_ids = {});
  virtual at::Tensor embed(const at::Tensor& tokens) = 0;

  /// The same pass from tokens, as the embeddings, each block, and the head.
  Chain chain();

  /// The transformer blocks, in order.
  const std::vector<std::shared_ptr<Module>>& layers() const { return layers_; }
  const ModelConfig& config() const { return config_; }
  int64_t vocab_size() const;

  /// What every block needs to know about the sequences.
  struct Sequences {
    int64_t length = 0;
    /// As `causal_mask` makes it.
    at::Tensor mask;
    at::Tensor position_ids;
    /// A RopeTable's result, if the model rotates.
    at::Tensor freqs_cis;
  };

 protected:
  LanguageModelImpl(std::string name, ModelConfig config);

  /// From the embeddings to the first block's input.
  virtual at::Tensor enter(const at::Tensor& embeddings, const Sequences& sequences) = 0;
  virtual at::Tensor block(size_t index, const at::Tensor& hidden, const Sequences& sequences) = 0;
  /// From the last block's output to the logits.
  virtual at::Tensor leave(const at::Tensor& hidden, const Sequences& sequences) = 0;

  /// Registers a head with a weight of its own, or with that of `embedding`.
  nn::Linear register_head(const nn::Embedding& embedding, bool is_tied);
  /// Draws matrices from a normal distribution and zeroes biases. A parameter's values depend only
  /// on the seed and its name.
  void initialize(double deviation);

  std::vector<std::shared_ptr<Module>> layers_;
  /// The names of the modules that `embed` and `enter` use, and of those that `leave` uses.
  std::vector<std::string> entry_modules_;
  std::vector<std::string> exit_modules_;
  std::optional<RopeTable> rope_;

 private:
  Sequences describe(const at::Tensor& input, const at::Tensor& attention_mask,
                     const at::Tensor& position_ids);
  at::Tensor run_segment(size_t index, const at::Tensor& hidden, const Sequences& sequences);

  ModelConfig config_;
};

TESSERA_MODULE(LanguageModel);

/// The dotted name of a block, at which a pipeline may be split.
std::string block_name(const ModelConfig& config, int64_t index);
int64_t block_count(const ModelConfig& config);

}  // namespace tessera::models
