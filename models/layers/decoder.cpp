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

double count_attention_weights(const DecoderParts& parts) {
  const auto& shape = parts.shape;
  const auto width = static_cast<double>(shape.hidden_size);
  const auto heads = static_cast<double>(shape.num_attention_heads);
  const auto rotated = static_cast<double>(shape.head_size());
  if (!parts.latent) {
    return 2 * width * rotated * (heads + static_cast<double>(shape.kv_heads()));
  }
  const auto& latent = *parts.latent;
  const auto plain = static_cast<double>(latent.plain_size);
  const auto values = static_cast<double>(latent.value_size);
  const auto key_rank = static_cast<double>(latent.key_rank);
  const double queries = heads * (plain + rotated);
  return (latent.query_rank ? static_cast<double>(*latent.query_rank) * (width + queries)
                            : width * queries) +
         width * (key_rank + rotated) + key_rank * heads * (plain + values) +
         heads * values * width;
}

/// Replaces the MLPs of the outline's average block by mixtures, for the share of layers that has
/// one.
void count_mixtures(const DecoderParts& parts, ModelOutline& outline) {
  const auto& mixture = parts.mixture;
  check_mixture_options(mixture);
  outline.mixtures = std::ssize(parts.mixture_layers);
  outline.routing = parts.routing;
  outline.routing.num_local_experts = mixture.experts;
  outline.routing.num_experts_per_tok = mixture.experts_per_token;
  const double scale =
      static_cast<double>(outline.mixtures * outline.width) / static_cast<double>(outline.blocks);
  outline.routed_weights = scale * static_cast<double>(3 * mixture.experts * mixture.inner_width);
  outline.block_weights +=
      outline.routed_weights +
      scale *
          static_cast<double>(mixture.experts + 3 * (mixture.shared_width - outline.inner_width));
  outline.inner_width = mixture.experts_per_token * mixture.inner_width + mixture.shared_width;
}

}  // namespace

ModelOutline decoder_outline(const DecoderParts& parts) {
  const auto& shape = parts.shape;
  activation_named(shape.hidden_act);
  check_fraction("resid_pdrop", parts.residual_dropout);
  check_positive("logits_scaling", parts.logit_divisor);
  check_positive("final_logit_softcapping", parts.logit_cap.value_or(1));
  check_rope(parts.window_rope.value_or(shape.rope), shape.head_size());
  TESSERA_CHECK(parts.windows.empty() || std::ssize(parts.windows) == shape.num_hidden_layers,
                "DecoderParts::windows has {} entries, but there are {} layers.",
                parts.windows.size(), shape.num_hidden_layers);
  const int64_t head_channels =
      parts.latent ? (parts.latent->plain_size + shape.head_size() + parts.latent->value_size) / 2
                   : shape.head_size();
  const int64_t original =
      shape.rope.original_max_position_embeddings.value_or(shape.max_position_embeddings);
  ModelOutline outline{
      .vocab_size = shape.vocab_size,
      .width = shape.hidden_size,
      .heads = shape.num_attention_heads,
      .inner_width = shape.intermediate_size,
      .blocks = shape.num_hidden_layers,
      .blocks_name = "model.layers",
      .block_weights = count_attention_weights(parts) +
                       static_cast<double>(3 * shape.hidden_size * shape.intermediate_size),
      .has_tied_head = shape.tie_word_embeddings,
      .longest_short_sequence = shape.rope.long_factor ? std::optional(original) : std::nullopt,
      .export_obstacle =
          parts.exports_only_even_heads && shape.hidden_size % shape.num_attention_heads != 0
              ? fmt::format(
                    "its hidden_size ({}) is not a multiple of its num_attention_heads ({})",
                    shape.hidden_size, shape.num_attention_heads)
              : "",
      .attention_width = shape.num_attention_heads * head_channels};
  if (!parts.mixture_layers.empty()) {
    count_mixtures(parts, outline);
  }
  return outline;
}

void add_mixtures(DecoderParts& parts, MixtureOptions mixture,
                  const std::function<bool(int64_t layer)>& has_mixture) {
  parts.mixture = std::move(mixture);
  parts.mixture.width = parts.shape.hidden_size;
  parts.mixture.activation = parts.shape.hidden_act;
  for (int64_t layer = 0; layer < parts.shape.num_hidden_layers; ++layer) {
    if (!has_mixture || has_mixture(layer)) {
      parts.mixture_layers.insert(layer);
    }
  }
}

void add_mixtures(DecoderParts& parts, const RoutingConfig& routing, MixtureOptions mixture,
                  const std::function<bool(int64_t layer)>& has_mixture) {
  parts.routing = routing;
  mixture.experts = routing.num_local_experts;
  mixture.experts_per_token = routing.num_experts_per_tok;
  add_mixtures(parts, std::move(mixture), has_mixture);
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
    : self_attn(register_module("self_attn", make_attention(parts, layer))),
      residual_scale_(parts.residual_scale),
      residual_dropout_(parts.residual_dropout) {
  if (parts.mixture_layers.contains(layer)) {
    mixture_ = register_module("mlp", Mixture(parts.mixture));
  } else {
    mlp_ = register_module(
        "mlp", parts.make_mlp ? parts.make_mlp(parts, layer) : std::make_shared<MlpImpl>(parts));
  }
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
  return hidden.add(branch(mlp_ ? mlp_(for_mlp) : mixture_(for_mlp), after_mlp_), residual_scale_);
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

std::optional<DecoderImpl::HeadInput> DecoderImpl::head_input(const at::Tensor& hidden) {
  return HeadInput{norm_(hidden), {lm_head_->weight, 1 / parts_.logit_divisor, parts_.logit_cap}};
}

}  // namespace tessera::models
