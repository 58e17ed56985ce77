#pragma once

#include <tessera/models/language_model.h>
#include <tessera/models/rope.h>

namespace tessera::models {

class RMSNormImpl : public torch::nn::Module {
 public:
  RMSNormImpl(int64_t width, double epsilon);
  at::Tensor forward(const at::Tensor& input);

  at::Tensor weight;

 private:
  double epsilon_;
};
TESSERA_MODULE(RMSNorm);

class AttentionImpl : public torch::nn::Module {
 public:
  explicit AttentionImpl(const LlamaConfig& config);

  /// `input` is [batch, length, width] and `freqs_cis` a RopeTable's result. `attention_mask` is as
  /// `causal_mask` makes it. With `qk_clip`, each head's largest logit goes into `qk_logits`.
  at::Tensor forward(const at::Tensor& input, const at::Tensor& freqs_cis,
                     const at::Tensor& attention_mask = {}, const at::Tensor& position_ids = {},
                     bool qk_clip = false);
  /// The key head that each query head is multiplied with.
  virtual std::vector<int64_t> key_heads() const;

  nn::Linear q_proj{nullptr};
  nn::Linear k_proj{nullptr};
  nn::Linear v_proj{nullptr};
  nn::Linear o_proj{nullptr};
  /// [heads]: the largest since it was last reset. Under tensor parallelism it is Shard(0).
  at::Tensor qk_logits;

 protected:
  /// Both take [batch, length, heads, size].
  virtual at::Tensor mix(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const at::Tensor& mask);
  virtual at::Tensor head_maxima(const at::Tensor& query, const at::Tensor& key,
                                 const at::Tensor& mask) const;
  double dropout() const { return is_training() ? dropout_ : 0; }

  int64_t heads_;
  int64_t kv_heads_;
  int64_t head_size_;

 private:
  double dropout_;
};
TESSERA_MODULE(Attention);

class MlpImpl : public torch::nn::Module {
 public:
  explicit MlpImpl(const LlamaConfig& config);
  at::Tensor forward(const at::Tensor& input);

 protected:
  virtual at::Tensor combine(const at::Tensor& gate, const at::Tensor& up);

 private:
  nn::Linear gate_proj_{nullptr};
  nn::Linear up_proj_{nullptr};
  nn::Linear down_proj_{nullptr};
};
TESSERA_MODULE(Mlp);

class DecoderLayerImpl : public torch::nn::Module {
 public:
  DecoderLayerImpl(const LlamaConfig& config, Attention attention, Mlp mlp);
  at::Tensor forward(const at::Tensor& input, const at::Tensor& freqs_cis,
                     const at::Tensor& attention_mask, const at::Tensor& position_ids,
                     bool qk_clip);

  Attention self_attn;

 private:
  Mlp mlp_;
  RMSNorm input_layernorm_;
  RMSNorm post_attention_layernorm_;
};
TESSERA_MODULE(DecoderLayer);

/// Llama, or with other layers Motif.
class DecoderImpl : public LanguageModelImpl {
 public:
  DecoderImpl(std::string name, ModelConfig config, const LlamaConfig& shape,
              const std::function<DecoderLayer(int64_t index)>& make_layer);

  at::Tensor embed(const at::Tensor& tokens) override { return embed_tokens_(tokens); }

  std::vector<DecoderLayer> blocks;
  /// Whether forward passes in training record each attention's `qk_logits`.
  bool tracks_qk_logits = false;

 private:
  at::Tensor enter(const at::Tensor& embeddings, const Sequences& sequences) override;
  at::Tensor block(size_t index, const at::Tensor& hidden, const Sequences& sequences) override;
  at::Tensor leave(const at::Tensor& hidden, const Sequences& sequences) override;

  nn::Embedding embed_tokens_{nullptr};
  RMSNorm norm_{nullptr};
  nn::Linear lm_head_{nullptr};
};
TESSERA_MODULE(Decoder);

Decoder llama(const LlamaConfig& config);

}  // namespace tessera::models
