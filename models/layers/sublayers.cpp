#include <tessera/dtensor/fused.h>
#include <tessera/models/decoder.h>
#include <tessera/plans/autocast.h>

namespace tessera::models {
namespace {

nn::Linear linear(int64_t inputs, int64_t outputs, bool bias) {
  return nn::Linear(torch::nn::LinearOptions(inputs, outputs).bias(bias));
}

}  // namespace

RMSNormImpl::RMSNormImpl(int64_t width, double epsilon, bool offsets_gains)
    : weight(register_parameter("weight", torch::full({width}, offsets_gains ? 0.0 : 1.0))),
      epsilon_(epsilon),
      offsets_gains_(offsets_gains) {}

at::Tensor RMSNormImpl::forward(const at::Tensor& input) {
  return fused::rms_norm_as(input, gains(), epsilon_, output_dtype());
}

std::pair<at::Tensor, at::Tensor> RMSNormImpl::add_and_norm(const at::Tensor& residual,
                                                            const at::Tensor& branch) {
  return fused::add_rms_norm(residual, branch, gains(), epsilon_, output_dtype());
}

at::ScalarType RMSNormImpl::output_dtype() const {
  return feeds_products && weight.scalar_type() == at::kFloat ? Autocast::current(weight.device())
                                                              : weight.scalar_type();
}

AttentionImpl::AttentionImpl(const DecoderParts& parts, int64_t layer)
    : heads_(parts.shape.num_attention_heads),
      kv_heads_(parts.shape.kv_heads()),
      head_size_(parts.shape.head_size()),
      layer_(layer),
      window_(parts.windows.empty() ? 0 : parts.windows.at(layer)),
      rotation_(window_ > 0 && parts.window_rope ? 1 : 0),
      dropout_(parts.shape.attention_dropout),
      scale_(parts.attention_scale),
      head_norm_(parts.head_norm) {
  const auto& shape = parts.shape;
  const auto projection = [&](const char* name, int64_t heads) {
    return register_module(name,
                           linear(shape.hidden_size, heads * head_size_, shape.attention_bias));
  };
  if (parts.fuses_projections) {
    qkv_proj = projection("qkv_proj", heads_ + 2 * kv_heads_);
  } else if (!parts.latent) {
    q_proj = projection("q_proj", heads_);
    k_proj = projection("k_proj", kv_heads_);
    v_proj = projection("v_proj", kv_heads_);
  }
  const int64_t value_size = parts.latent ? parts.latent->value_size : head_size_;
  o_proj = register_module("o_proj", linear(heads_ * value_size, shape.hidden_size,
                                            shape.attention_bias && parts.has_output_bias));
  if (head_norm_ != HeadNorm::None) {
    const auto norm = [&](int64_t heads) {
      return RMSNorm((head_norm_ == HeadNorm::AllHeads ? heads : 1) * head_size_,
                     shape.rms_norm_eps, parts.offsets_gains);
    };
    q_norm_ = register_module("q_norm", norm(heads_));
    k_norm_ = register_module("k_norm", norm(kv_heads_));
  }
}

at::Tensor AttentionImpl::as_heads(const at::Tensor& features, const RMSNorm& norm) const {
  const std::array sizes{features.size(-1) / head_size_, head_size_};
  if (norm.is_empty()) {
    return features.unflatten(-1, sizes);
  }
  return head_norm_ == HeadNorm::AllHeads ? norm(features).unflatten(-1, sizes)
                                          : norm(features.unflatten(-1, sizes));
}

AttentionImpl::Heads AttentionImpl::project(const at::Tensor& input, const Rotation& rotate) {
  const int64_t kv_width = kv_heads_ * head_size_;
  const auto projected =
      qkv_proj ? qkv_proj(input).split_with_sizes({heads_ * head_size_, kv_width, kv_width}, -1)
               : Tensors{q_proj(input), k_proj(input), v_proj(input)};
  return {rotate(as_heads(projected[0], q_norm_)), rotate(as_heads(projected[1], k_norm_)),
          as_heads(projected[2], nullptr)};
}

at::Tensor AttentionImpl::forward(const at::Tensor& input, const AttentionContext& context) {
  auto [query, key, value] = project(input, context.rotations.at(rotation_));
  auto mask = context.mask;
  mask.window = window_;
  for (const auto& observe : context.observers) {
    observe(*this, query, key, mask);
  }
  if (context.cache) {
    context.cache->update(layer_, key, value);
  }
  return o_proj(mix(query, key, value, mask).flatten(2));
}

std::vector<int64_t> AttentionImpl::key_heads() const {
  std::vector<int64_t> keys(heads_);
  for (int64_t head = 0; head < heads_; ++head) {
    keys[head] = head * kv_heads_ / heads_;
  }
  return keys;
}

void AttentionImpl::note_largest_logits(const at::Tensor& query, const at::Tensor& key,
                                        const AttentionMask& mask) {
  if (head_norm_ == HeadNorm::None) {
    const auto maxima = head_maxima(query.detach(), key.detach(), mask);
    qk_logits =
        at::maximum(maxima, qk_logits.defined() ? qk_logits : at::full_like(maxima, -INFINITY));
  }
}

void AttentionImpl::scale_heads(const at::Tensor& query_scales, const at::Tensor& key_scales) {
  const auto scale = [&](const nn::Linear& layer, const at::Tensor& scales) {
    const auto rows = scales.repeat_interleave(head_size_);
    layer->weight.mul_(rows.unsqueeze(1));
    if (layer->bias.defined()) {
      layer->bias.mul_(rows);
    }
  };
  if (qkv_proj) {
    scale(qkv_proj, at::cat({query_scales, key_scales, at::ones_like(key_scales)}));
  } else {
    scale(q_proj, query_scales);
    scale(k_proj, key_scales);
  }
}

at::Tensor AttentionImpl::mix(const at::Tensor& query, const at::Tensor& key,
                              const at::Tensor& value, const AttentionMask& mask) {
  return attend(query, key, value, mask, dropout(), scale_);
}

at::Tensor AttentionImpl::head_maxima(const at::Tensor& query, const at::Tensor& key,
                                      const AttentionMask& mask) const {
  return largest_logits(query, key, mask, scale_);
}

MlpImpl::MlpImpl(const DecoderParts& parts)
    : activation_(parts.shape.hidden_act == "silu" ? nullptr
                                                   : activation_named(parts.shape.hidden_act)) {
  const int64_t width = parts.shape.hidden_size;
  const int64_t inner = parts.shape.intermediate_size;
  const bool bias = parts.shape.mlp_bias;
  if (parts.fuses_projections) {
    gate_up_proj_ = register_module("gate_up_proj", linear(width, 2 * inner, bias));
  } else {
    gate_proj_ = register_module("gate_proj", linear(width, inner, bias));
    up_proj_ = register_module("up_proj", linear(width, inner, bias));
  }
  down_proj_ = register_module("down_proj", linear(inner, width, bias));
}

at::Tensor MlpImpl::forward(const at::Tensor& input) {
  const auto halves = gate_up_proj_ ? gate_up_proj_(input).chunk(2, -1)
                                    : Tensors{gate_proj_(input), up_proj_(input)};
  return down_proj_(combine(halves[0], halves[1]));
}

at::Tensor MlpImpl::combine(const at::Tensor& gate, const at::Tensor& up) {
  return activation_ != nullptr ? activation_(gate) * up : fused::swiglu(gate, up);
}

}  // namespace tessera::models
