#include <tessera/models/config_keys.h>
#include <tessera/models/decoder.h>
#include <tessera/models/layers/hidden_states.h>
#include <tessera/plans/extension.h>
#include <tessera/runtime/support/error.h>

namespace tessera::models {
namespace {

at::Tensor normed(const RMSNorm& norm, const at::Tensor& input) {
  return norm.is_empty() ? input : norm(input);
}

at::Tensor scaled(const at::Tensor& values, double factor) {
  return factor == 1 ? values : values * factor;
}

}  // namespace

ModelOutline decoder_outline(const DecoderParts& parts) {
  const auto& shape = parts.shape;
  activation_named(shape.hidden_act);
  check_fraction("resid_pdrop", parts.residual_dropout);
  check_positive("logits_scaling", parts.logit_divisor);
  check_positive("final_logit_softcapping", parts.logit_cap.value_or(1));
  check_rope(parts.window_rope.value_or(shape.rope), shape.head_size());
  const int64_t channels = shape.head_size() * (shape.num_attention_heads + shape.kv_heads());
  const int64_t original =
      shape.rope.original_max_position_embeddings.value_or(shape.max_position_embeddings);
  return {.vocab_size = shape.vocab_size,
          .width = shape.hidden_size,
          .heads = shape.num_attention_heads,
          .inner_width = shape.intermediate_size,
          .blocks = shape.num_hidden_layers,
          .blocks_name = "model.layers",
          .block_weights = static_cast<double>(shape.hidden_size) *
                           static_cast<double>(2 * channels + 3 * shape.intermediate_size),
          .has_tied_head = shape.tie_word_embeddings,
          .longest_short_sequence = shape.rope.long_factor ? std::optional(original) : std::nullopt,
          .export_obstacle =
              parts.exports_only_even_heads && shape.hidden_size % shape.num_attention_heads != 0
                  ? fmt::format(
                        "its hidden_size ({}) is not a multiple of its num_attention_heads ({})",
                        shape.hidden_size, shape.num_attention_heads)
                  : ""};
}

std::vector<int64_t> layer_windows(const LlamaConfig& shape, std::optional<int64_t> window,
                                   const std::optional<std::vector<std::string>>& layer_types,
                                   const std::function<bool(int64_t layer)>& has_window) {
  check_size("sliding_window", window.value_or(1));
  TESSERA_CHECK(!layer_types || std::ssize(*layer_types) == shape.num_hidden_layers,
                "layer_types must have an entry for each of the {} layers.",
                shape.num_hidden_layers);
  std::vector<int64_t> windows;
  for (int64_t layer = 0; layer < shape.num_hidden_layers; ++layer) {
    bool slides = has_window(layer);
    if (layer_types) {
      const auto& type = (*layer_types)[layer];
      slides = type == "sliding_attention";
      TESSERA_CHECK(slides ? window.has_value() : type == "full_attention",
                    "layer_types: \"{}\" must be full_attention, or with a sliding_window "
                    "sliding_attention.",
                    type);
    }
    windows.push_back(slides ? window.value_or(0) : 0);
  }
  return windows;
}

DecoderLayerImpl::DecoderLayerImpl(const DecoderParts& parts, int64_t layer)
    : self_attn(register_module("self_attn", parts.make_attention
                                                 ? parts.make_attention(parts, layer)
                                                 : std::make_shared<AttentionImpl>(parts, layer))),
      mlp_(register_module(
          "mlp", parts.make_mlp ? parts.make_mlp(parts, layer) : std::make_shared<MlpImpl>(parts))),
      residual_scale_(parts.residual_scale),
      residual_dropout_(parts.residual_dropout) {
  const auto norm = [&](const char* name) {
    return register_module(
        name, RMSNorm(parts.shape.hidden_size, parts.shape.rms_norm_eps, parts.offsets_gains));
  };
  // Hugging Face gives the name "post_attention_layernorm" to whichever norm follows attention
  // first.
  if (parts.norms_inputs) {
    before_attention_ = norm("input_layernorm");
    before_mlp_ =
        norm(parts.norms_outputs ? "pre_feedforward_layernorm" : "post_attention_layernorm");
    before_attention_->feeds_products = true;
    before_mlp_->feeds_products = true;
  }
  if (parts.norms_outputs) {
    after_attention_ = norm("post_attention_layernorm");
    after_mlp_ = norm("post_feedforward_layernorm");
  }
}

at::Tensor DecoderLayerImpl::branch(const at::Tensor& output, const RMSNorm& norm) const {
  return at::dropout(normed(norm, output), residual_dropout_, is_training());
}

std::pair<at::Tensor, at::Tensor> DecoderLayerImpl::join(const at::Tensor& input,
                                                         const at::Tensor& attended) {
  // A hook on the norm must see the sum as its input.
  if (before_mlp_ && residual_scale_ == 1 && !detail::has_forward_hooks(*before_mlp_)) {
    return before_mlp_->add_and_norm(input, attended);
  }
  const auto sum = input.add(attended, residual_scale_);
  return {sum, normed(before_mlp_, sum)};
}

at::Tensor DecoderLayerImpl::forward(const at::Tensor& input, const AttentionContext& context) {
  const auto [hidden, for_mlp] =
      join(input, branch(self_attn(normed(before_attention_, input), context), after_attention_));
  return hidden.add(branch(mlp_(for_mlp), after_mlp_), residual_scale_);
}

DecoderImpl::DecoderImpl(std::string name, ModelConfig config, DecoderParts parts)
    : LanguageModelImpl(std::move(name), std::move(config)), parts_(std::move(parts)) {
  const auto& shape = parts_.shape;
  ropes_.emplace_back(shape.rope, shape.head_size(), shape.max_position_embeddings);
  if (parts_.window_rope) {
    ropes_.emplace_back(*parts_.window_rope, shape.head_size(), shape.max_position_embeddings);
  }
  entry_modules_ = {"model.embed_tokens"};
  exit_modules_ = {"model.norm", "lm_head"};
  const auto body = register_module("model", std::make_shared<Module>("Model"));
  embed_tokens_ =
      body->register_module("embed_tokens", nn::Embedding(shape.vocab_size, shape.hidden_size));
  embed_tokens_->options.padding_idx(shape.pad_token_id);
  const auto list = body->register_module("layers", std::make_shared<Module>("Layers"));
  for (int64_t index = 0; index < shape.num_hidden_layers; ++index) {
    blocks.emplace_back(list->register_module(std::to_string(index), DecoderLayer(parts_, index)));
    layers_.push_back(blocks.back().ptr());
  }
  norm_ = body->register_module(
      "norm", RMSNorm(shape.hidden_size, shape.rms_norm_eps, parts_.offsets_gains));
  norm_->feeds_products = true;
  lm_head_ = register_head(embed_tokens_, shape.tie_word_embeddings);
  if (!parts_.head_alias.empty()) {
    detail::add_plan_alias(*lm_head_, parts_.head_alias);
  }
  initialize(shape.initializer_range);
}

at::Tensor DecoderImpl::embed(const at::Tensor& tokens) {
  // A frozen embedding may be stored in a narrower dtype than the rest of the model.
  return scaled(detail::look_up(embed_tokens_, tokens, norm_->weight.scalar_type()),
                parts_.embedding_scale);
}

at::Tensor DecoderImpl::enter(const at::Tensor& embeddings, const AttentionContext& /*context*/) {
  return embeddings;
}

at::Tensor DecoderImpl::block(size_t index, const at::Tensor& hidden,
                              const AttentionContext& context) {
  if (!tracks_qk_logits || !is_training()) {
    return blocks[index](hidden, context);
  }
  auto observed = context;
  observed.observers.emplace_back(&AttentionImpl::note_largest_logits);
  return blocks[index](hidden, observed);
}

at::Tensor DecoderImpl::leave(const at::Tensor& hidden, const AttentionContext& context) {
  const auto wanted = context.cache ? hidden.slice(1, -1) : hidden;
  const auto logits = scaled(lm_head_(norm_(wanted)), 1 / parts_.logit_divisor);
  const auto& cap = parts_.logit_cap;
  return cap ? (logits / *cap).tanh() * *cap : logits;
}

}  // namespace tessera::models
