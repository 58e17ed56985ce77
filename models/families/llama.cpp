#include <tessera/dtensor/fused.h>
#include <tessera/models/attention.h>
#include <tessera/models/llama.h>

namespace tessera::models {
namespace {

nn::Linear linear(int64_t inputs, int64_t outputs, bool bias) {
  return nn::Linear(torch::nn::LinearOptions(inputs, outputs).bias(bias));
}

}  // namespace

RMSNormImpl::RMSNormImpl(int64_t width, double epsilon)
    : weight(register_parameter("weight", torch::ones({width}))), epsilon_(epsilon) {}

at::Tensor RMSNormImpl::forward(const at::Tensor& input) {
  return fused::rms_norm(input.to(weight.scalar_type()), weight, epsilon_);
}

AttentionImpl::AttentionImpl(const LlamaConfig& config)
    : heads_(config.num_attention_heads),
      kv_heads_(config.kv_heads()),
      head_size_(config.head_size()),
      dropout_(config.attention_dropout) {
  const int64_t width = config.hidden_size;
  q_proj = register_module("q_proj", linear(width, heads_ * head_size_, config.attention_bias));
  k_proj = register_module("k_proj", linear(width, kv_heads_ * head_size_, config.attention_bias));
  v_proj = register_module("v_proj", linear(width, kv_heads_ * head_size_, config.attention_bias));
  o_proj = register_module("o_proj", linear(heads_ * head_size_, width, config.attention_bias));
}

at::Tensor AttentionImpl::forward(const at::Tensor& input, const at::Tensor& freqs_cis,
                                  const at::Tensor& attention_mask, const at::Tensor& position_ids,
                                  bool qk_clip) {
  const Rotation rotate(freqs_cis, input.size(1), position_ids);
  const auto query = rotate(q_proj(input).unflatten(-1, {heads_, head_size_}));
  const auto key = rotate(k_proj(input).unflatten(-1, {kv_heads_, head_size_}));
  const auto value = v_proj(input).unflatten(-1, {kv_heads_, head_size_});
  if (qk_clip) {
    const auto maxima = head_maxima(query.detach(), key.detach(), attention_mask);
    qk_logits =
        at::maximum(maxima, qk_logits.defined() ? qk_logits : at::full_like(maxima, -INFINITY));
  }
  return o_proj(mix(query, key, value, attention_mask).flatten(2));
}

std::vector<int64_t> AttentionImpl::key_heads() const {
  std::vector<int64_t> keys(heads_);
  for (int64_t head = 0; head < heads_; ++head) {
    keys[head] = head * kv_heads_ / heads_;
  }
  return keys;
}

at::Tensor AttentionImpl::mix(const at::Tensor& query, const at::Tensor& key,
                              const at::Tensor& value, const at::Tensor& mask) {
  return attend(query, key, value, mask, dropout());
}

at::Tensor AttentionImpl::head_maxima(const at::Tensor& query, const at::Tensor& key,
                                      const at::Tensor& mask) const {
  return largest_logits(query, key, mask);
}

MlpImpl::MlpImpl(const LlamaConfig& config) {
  const int64_t width = config.hidden_size;
  gate_proj_ =
      register_module("gate_proj", linear(width, config.intermediate_size, config.mlp_bias));
  up_proj_ = register_module("up_proj", linear(width, config.intermediate_size, config.mlp_bias));
  down_proj_ =
      register_module("down_proj", linear(config.intermediate_size, width, config.mlp_bias));
}

at::Tensor MlpImpl::forward(const at::Tensor& input) {
  const auto gate = gate_proj_(input);
  return down_proj_(combine(gate, up_proj_(input)));
}

at::Tensor MlpImpl::combine(const at::Tensor& gate, const at::Tensor& up) {
  return fused::swiglu(gate, up);
}

DecoderLayerImpl::DecoderLayerImpl(const LlamaConfig& config, Attention attention, Mlp mlp)
    : self_attn(register_module("self_attn", std::move(attention))),
      mlp_(register_module("mlp", std::move(mlp))),
      input_layernorm_(
          register_module("input_layernorm", RMSNorm(config.hidden_size, config.rms_norm_eps))),
      post_attention_layernorm_(register_module(
          "post_attention_layernorm", RMSNorm(config.hidden_size, config.rms_norm_eps))) {}

at::Tensor DecoderLayerImpl::forward(const at::Tensor& input, const at::Tensor& freqs_cis,
                                     const at::Tensor& attention_mask,
                                     const at::Tensor& position_ids, bool qk_clip) {
  const auto hidden =
      input + self_attn(input_layernorm_(input), freqs_cis, attention_mask, position_ids, qk_clip);
  return hidden + mlp_(post_attention_layernorm_(hidden));
}

DecoderImpl::DecoderImpl(std::string name, ModelConfig config, const LlamaConfig& shape,
                         const std::function<DecoderLayer(int64_t index)>& make_layer)
    : LanguageModelImpl(std::move(name), std::move(config)) {
  rope_.emplace(shape.rope, shape.head_size(), shape.max_position_embeddings);
  entry_modules_ = {"model.embed_tokens"};
  exit_modules_ = {"model.norm", "lm_head"};
  const auto body = register_module("model", std::make_shared<Module>("Model"));
  embed_tokens_ =
      body->register_module("embed_tokens", nn::Embedding(shape.vocab_size, shape.hidden_size));
  embed_tokens_->options.padding_idx(shape.pad_token_id);
  const auto list = body->register_module("layers", std::make_shared<Module>("Layers"));
  for (int64_t index = 0; index < shape.num_hidden_layers; ++index) {
    blocks.emplace_back(list->register_module(std::to_string(index), make_layer(index)));
    layers_.push_back(blocks.back().ptr());
  }
  norm_ = body->register_module("norm", RMSNorm(shape.hidden_size, shape.rms_norm_eps));
  lm_head_ = register_head(embed_tokens_, shape.tie_word_embeddings);
  initialize(shape.initializer_range);
}

at::Tensor DecoderImpl::enter(const at::Tensor& embeddings, const Sequences& /*sequences*/) {
  return embeddings;
}

at::Tensor DecoderImpl::block(size_t index, const at::Tensor& hidden, const Sequences& sequences) {
  return blocks[index](hidden, sequences.freqs_cis, sequences.mask, sequences.position_ids,
                       tracks_qk_logits && is_training());
}

at::Tensor DecoderImpl::leave(const at::Tensor& hidden, const Sequences& /*sequences*/) {
  return lm_head_(norm_(hidden));
}

Decoder llama(const LlamaConfig& config) {
  return Decoder("LlamaForCausalLM", config, config, [&](int64_t /*index*/) {
    return DecoderLayer(config, Attention(config), Mlp(config));
  });
}

}  // namespace tessera::models
