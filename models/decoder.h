#pragma once

#include <set>

#include <tessera/models/activations.h>
#include <tessera/models/language_model.h>
#include <tessera/models/mixture.h>

// The one decoder of which Llama and its relatives are made, and the description of its parts.
namespace tessera::models {

/// Where queries and keys are normed before they are rotated.
enum class HeadNorm : uint8_t { None, EachHead, AllHeads };

/// The sizes of DeepSeek's latent attention. `head_dim` counts a head's rotated channels.
struct LatentSizes {
  /// Without it, queries come straight from the input.
  std::optional<int64_t> query_rank = 1536;
  int64_t key_rank = 512;
  /// A head's channels that are not rotated, and those of its value.
  int64_t plain_size = 128;
  int64_t value_size = 128;
  /// Whether RoPE turns neighbouring channels together.
  bool pairs_neighbours = true;
};

/// How a decoder differs from Llama.
struct DecoderParts {
  template <typename Impl>
  using Maker = std::function<std::shared_ptr<Impl>(const DecoderParts& parts, int64_t layer)>;

  /// The sizes, RoPE, activation and biases.
  LlamaConfig shape;

  /// Whether `shape.attention_bias` covers the output projection too.
  bool has_output_bias = true;
  /// Uses "qkv_proj" and "gate_up_proj" in place of five separate projections.
  bool fuses_projections = false;
  HeadNorm head_norm = HeadNorm::None;
  /// By default 1 / sqrt(head size).
  std::optional<double> attention_scale;
  /// The sliding window of each layer, or zero for full attention. It may be empty if no layer has
  /// one.
  std::vector<int64_t> windows;
  /// The RoPE of the layers that have a sliding window, if it is not `shape.rope`.
  std::optional<RopeConfig> window_rope;
  std::optional<LatentSizes> latent;

  /// The layers that have a mixture of experts in place of the MLP. See `add_mixtures`.
  std::set<int64_t> mixture_layers;
  MixtureOptions mixture;
  RoutingConfig routing{.router_aux_loss_coef = 0};

  bool norms_inputs = true;
  /// Each sublayer's output is normed before it joins the residual sum.
  bool norms_outputs = false;
  /// A norm's gain is 1 + its weight, which starts at zero.
  bool offsets_gains = false;

  double embedding_scale = 1;
  double residual_scale = 1;
  double residual_dropout = 0;
  double logit_divisor = 1;
  /// Maps a logit x to cap * tanh(x / cap).
  std::optional<double> logit_cap;

  /// `transformers` refuses the family's config unless the heads divide the width.
  bool exports_only_even_heads = false;

  /// Factories for attention and MLP classes of the family's own. `heads_together` consecutive
  /// heads must stay on one rank.
  Maker<AttentionImpl> make_attention;
  Maker<MlpImpl> make_mlp;
  int64_t heads_together = 1;
  /// A second name by which plans can find "lm_head".
  std::string head_alias;
};

/// Throws an error that names the key, if a value cannot work.
ModelOutline decoder_outline(const DecoderParts& parts);

/// `DecoderParts::windows` from a config's "layer_types", or without that from `has_window`.
std::vector<int64_t> layer_windows(const LlamaConfig& shape, std::optional<int64_t> window,
                                   const std::optional<std::vector<std::string>>& layer_types,
                                   const std::function<bool(int64_t layer)>& has_window);

/// Gives the layers that `has_mixture` a mixture of the decoder's width and activation.
void add_mixtures(DecoderParts& parts, MixtureOptions mixture,
                  const std::function<bool(int64_t layer)>& has_mixture);
/// The same with the counts and the balancing loss of `routing`, and by default in all layers.
void add_mixtures(DecoderParts& parts, const RoutingConfig& routing, MixtureOptions mixture,
                  const std::function<bool(int64_t layer)>& has_mixture = nullptr);

class RMSNormImpl : public torch::nn::Module {
 public:
  RMSNormImpl(int64_t width, double epsilon, bool offsets_gains = false);
  at::Tensor forward(const at::Tensor& input);
  /// `residual + branch`, and its norm. It runs no hooks.
  std::pair<at::Tensor, at::Tensor> add_and_norm(const at::Tensor& residual,
                                                 const at::Tensor& branch);

  at::Tensor weight;
  /// Whether only matrix products read the output. Under Autocast it is then made in their dtype.
  bool feeds_products = false;

 private:
  at::Tensor gains() const { return offsets_gains_ ? weight + 1 : weight; }
  at::ScalarType output_dtype() const;

  double epsilon_;
  bool offsets_gains_;
};
TESSERA_MODULE(RMSNorm);

class AttentionImpl : public torch::nn::Module {
 public:
  AttentionImpl(const DecoderParts& parts, int64_t layer);

  /// `input` is [batch, length, width].
  at::Tensor forward(const at::Tensor& input, const AttentionContext& context);

  /// The key head that each query head is multiplied with.
  virtual std::vector<int64_t> key_heads() const;
  /// An observer that keeps each head's largest attention logit in `qk_logits`, for QK-clip. Normed
  /// heads need no clipping, and are left out.
  void note_largest_logits(const at::Tensor& query, const at::Tensor& key,
                           const AttentionMask& mask);
  /// Multiplies the weights and biases of each query head and of each key head.
  virtual void scale_heads(const at::Tensor& query_scales, const at::Tensor& key_scales);

  /// Either the first three or `qkv_proj` are empty. Latent attention has its own keys and values.
  nn::Linear q_proj{nullptr};
  nn::Linear k_proj{nullptr};
  nn::Linear v_proj{nullptr};
  nn::Linear qkv_proj{nullptr};
  nn::Linear o_proj{nullptr};
  /// [heads]: each head's largest attention logit since this was last reset. Under tensor
  /// parallelism it is Shard(0).
  at::Tensor qk_logits;

 protected:
  /// The query, the key and the value, each [batch, length, heads, size].
  using Heads = std::array<at::Tensor, 3>;

  virtual Heads project(const at::Tensor& input, const Rotation& rotate);
  /// Both take [batch, length, heads, size].
  virtual at::Tensor mix(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const AttentionMask& mask);
  virtual at::Tensor head_maxima(const at::Tensor& query, const at::Tensor& key,
                                 const AttentionMask& mask) const;
  double dropout() const { return is_training() ? dropout_ : 0; }

  int64_t heads_;
  int64_t kv_heads_;
  int64_t head_size_;

 private:
  at::Tensor as_heads(const at::Tensor& features, const RMSNorm& norm) const;

  int64_t layer_;
  int64_t window_;
  size_t rotation_;
  double dropout_;
  std::optional<double> scale_;
  HeadNorm head_norm_;
  RMSNorm q_norm_{nullptr};
  RMSNorm k_norm_{nullptr};
};
TESSERA_MODULE(Attention);

/// The attention of the class that the parts ask for.
std::shared_ptr<AttentionImpl> make_attention(const DecoderParts& parts, int64_t layer);

class MlpImpl : public torch::nn::Module {
 public:
  explicit MlpImpl(const DecoderParts& parts);
  at::Tensor forward(const at::Tensor& input);

 protected:
  virtual at::Tensor combine(const at::Tensor& gate, const at::Tensor& up);

 private:
  /// Null for SiLU, which has a fused kernel.
  Activation activation_;
  nn::Linear gate_proj_{nullptr};
  nn::Linear up_proj_{nullptr};
  nn::Linear gate_up_proj_{nullptr};
  nn::Linear down_proj_{nullptr};
};
TESSERA_MODULE(Mlp);

class DecoderLayerImpl : public torch::nn::Module {
 public:
  DecoderLayerImpl(const DecoderParts& parts, int64_t layer);
  at::Tensor forward(const at::Tensor& input, const AttentionContext& context);

  Attention self_attn;

 private:
  /// What a sublayer's output adds to the residual sum, before it is scaled.
  at::Tensor branch(const at::Tensor& output, const RMSNorm& norm) const;
  /// The residual sum after attention, and the MLP's input.
  std::pair<at::Tensor, at::Tensor> join(const at::Tensor& input, const at::Tensor& attended);

  /// Those that the layer lacks are empty.
  Mlp mlp_{nullptr};
  Mixture mixture_{nullptr};
  RMSNorm before_attention_{nullptr};
  RMSNorm after_attention_{nullptr};
  RMSNorm before_mlp_{nullptr};
  RMSNorm after_mlp_{nullptr};
  double residual_scale_;
  double residual_dropout_;
};
TESSERA_MODULE(DecoderLayer);

class DecoderImpl : public LanguageModelImpl {
 public:
  DecoderImpl(std::string name, ModelConfig config, DecoderParts parts);

  at::Tensor embed(const at::Tensor& tokens) override;

  std::vector<DecoderLayer> blocks;
  /// Whether forward passes in training record each attention's `qk_logits`.
  bool tracks_qk_logits = false;

 private:
  at::Tensor enter(const at::Tensor& embeddings, const AttentionContext& context) override;
  at::Tensor block(size_t index, const at::Tensor& hidden,
                   const AttentionContext& context) override;
  at::Tensor leave(const at::Tensor& hidden, const AttentionContext& context) override;
  std::optional<HeadInput> head_input(const at::Tensor& hidden) override;

  DecoderParts parts_;
  nn::Embedding embed_tokens_{nullptr};
  RMSNorm norm_{nullptr};
  nn::Linear lm_head_{nullptr};
};
TESSERA_MODULE(Decoder);

}  // namespace tessera::models
