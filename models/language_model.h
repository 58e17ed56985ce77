#pragma once

#include <tessera/models/config.h>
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
  virtual at::Tensor forward_embeddings(const at::Tensor& embeddings,
                                        const at::Tensor& attention_mask,
                                        const at::Tensor& position_ids) = 0;
  virtual at::Tensor embed(const at::Tensor& tokens) = 0;

  /// The transformer blocks, in order.
  const std::vector<std::shared_ptr<Module>>& layers() const { return layers_; }
  const ModelConfig& config() const { return config_; }
  int64_t vocab_size() const;

 protected:
  LanguageModelImpl(std::string name, ModelConfig config);

  /// Registers a head with a weight of its own, or with that of `embedding`.
  nn::Linear register_head(const nn::Embedding& embedding, bool is_tied);
  /// Draws matrices from a normal distribution and zeroes biases. A parameter's values depend only
  /// on the seed and its name.
  void initialize(double deviation);

  std::vector<std::shared_ptr<Module>> layers_;

 private:
  ModelConfig config_;
};

TESSERA_MODULE(LanguageModel);

}  // namespace tessera::models
