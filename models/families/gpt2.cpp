#include <tessera/models/families.h>
#include <tessera/models/family.h>
#include <tessera/models/layers/hidden_states.h>
#include <tessera/plans/recompute.h>
#include <tessera/plans/styles.h>
#include <tessera/runtime/support/error.h>

namespace tessera::models {
namespace {

constexpr const char* kGpt2Class = "GPT2LMHeadModel";
/// `transformers` would take a rotary GPT-2 for a plain one, but refuses a type that it lacks.
constexpr const char* kRotaryGpt2 = "rotary_gpt2";

RopeConfig rope_of(const Gpt2Config& config) {
  return {.partial_rotary_factor = config.rotary_emb_fraction};
}

nn::LayerNorm layer_norm(const Gpt2Config& config) {
  return nn::LayerNorm(torch::nn::LayerNormOptions({config.n_embd}).eps(config.layer_norm_epsilon));
}

class Gpt2AttentionImpl : public torch::nn::Module {
 public:
  Gpt2AttentionImpl(const Gpt2Config& config, int64_t layer)
      : layer_(layer),
        heads_(config.n_head),
        dropout_(config.attn_pdrop),
        c_attn_(register_module("c_attn", nn::Linear(config.n_embd, 3 * config.n_embd))),
        c_proj_(register_module("c_proj", nn::Linear(config.n_embd, config.n_embd))) {
    const int64_t head_size = config.n_embd / heads_;
    scale_ = config.scale_attn_weights ? 1 / std::sqrt(static_cast<double>(head_size)) : 1;
    scale_ /= config.scale_attn_by_inverse_layer_idx ? static_cast<double>(layer + 1) : 1;
  }

  at::Tensor forward(const at::Tensor& rows, const AttentionContext& context) {
    auto parts = c_attn_(rows).unflatten(0, {-1, context.length}).chunk(3, -1);
    for (size_t part = 0; part < parts.size(); ++part) {
      parts[part] = parts[part].unflatten(-1, {heads_, -1});
      if (!context.rotations.empty() && part < 2) {
        parts[part] = context.rotations[0](parts[part]);
      }
    }
    if (context.cache) {
      context.cache->update(layer_, parts[1], parts[2]);
    }
    const auto mixed =
        attend(parts[0], parts[1], parts[2], context.mask, is_training() ? dropout_ : 0, scale_);
    return c_proj_(mixed.flatten(2).flatten(0, 1));
  }

 private:
  int64_t layer_;
  int64_t heads_;
  double dropout_;
  double scale_;
  nn::Linear c_attn_;
  nn::Linear c_proj_;
};

class Gpt2MlpImpl : public torch::nn::Module {
 public:
  explicit Gpt2MlpImpl(const Gpt2Config& config)
      : activation_(activation_named(config.activation_function)),
        c_fc_(register_module(
            "c_fc", nn::Linear(config.n_embd, config.n_inner.value_or(4 * config.n_embd)))),
        c_proj_(register_module("c_proj", nn::Linear(c_fc_->weight.size(0), config.n_embd))) {}

  at::Tensor forward(const at::Tensor& rows) { return c_proj_(activation_(c_fc_(rows))); }

 private:
  Activation activation_;
  nn::Linear c_fc_;
  nn::Linear c_proj_;
};

class Gpt2BlockImpl : public torch::nn::Module {
 public:
  Gpt2BlockImpl(const Gpt2Config& config, int64_t layer)
      : dropout_(config.resid_pdrop),
        ln_1_(register_module("ln_1", layer_norm(config))),
        attn_(register_module("attn", Hooked<Gpt2AttentionImpl>(config, layer))),
        ln_2_(register_module("ln_2", layer_norm(config))),
        mlp_(register_module("mlp", Hooked<Gpt2MlpImpl>(config))) {}

  at::Tensor forward(const at::Tensor& rows, const AttentionContext& context) {
    const auto hidden = rows + at::dropout(attn_(ln_1_(rows), context), dropout_, is_training());
    return hidden + at::dropout(mlp_(ln_2_(hidden)), dropout_, is_training());
  }

 private:
  double dropout_;
  nn::LayerNorm ln_1_;
  Hooked<Gpt2AttentionImpl> attn_;
  nn::LayerNorm ln_2_;
  Hooked<Gpt2MlpImpl> mlp_;
};

class Gpt2Impl final : public LanguageModelImpl {
 public:
  explicit Gpt2Impl(const Gpt2Config& config)
      : LanguageModelImpl(kGpt2Class, config), dropout_(config.embd_pdrop) {
    const auto body = register_module("transformer", std::make_shared<Module>("Model"));
    entry_modules_ = {"transformer.wte"};
    exit_modules_ = {"transformer.ln_f", "lm_head"};
    wte_ = body->register_module("wte", nn::Embedding(config.vocab_size, config.n_embd));
    if (config.n_positions > 0) {
      entry_modules_.emplace_back("transformer.wpe");
      wpe_ = body->register_module("wpe", nn::Embedding(config.n_positions, config.n_embd));
    }
    const int64_t head_size = config.n_embd / config.n_head;
    if (rotary_channels(rope_of(config), head_size) > 0) {
      ropes_.emplace_back(rope_of(config), head_size, /*max_positions=*/1);
    }
    const auto list = body->register_module("h", std::make_shared<Module>("Layers"));
    for (int64_t index = 0; index < config.n_layer; ++index) {
      blocks_.emplace_back(
          list->register_module(std::to_string(index), Hooked<Gpt2BlockImpl>(config, index)));
      layers_.push_back(blocks_.back().ptr());
    }
    ln_f_ = body->register_module("ln_f", layer_norm(config));
    lm_head_ = register_head(wte_, config.tie_word_embeddings);
    initialize(config.initializer_range);
  }

  at::Tensor embed(const at::Tensor& tokens) override {
    // A frozen embedding may be stored in a narrower dtype than the rest of the model.
    return detail::look_up(wte_, tokens, ln_f_->weight.scalar_type());
  }

 private:
  at::Tensor enter(const at::Tensor& embeddings, const AttentionContext& context) override {
    const int64_t length = context.length;
    auto hidden = embeddings;
    if (wpe_) {
      TESSERA_CHECK(context.positions.dim() > 1 || length <= wpe_->weight.size(0),
                    "GPT-2: a sequence of {} tokens is longer than n_positions ({}).", length,
                    wpe_->weight.size(0));
      hidden = hidden + wpe_(context.positions);
    }
    return at::dropout(hidden.flatten(0, 1), dropout_, is_training());
  }

  at::Tensor block(size_t index, const at::Tensor& hidden,
                   const AttentionContext& context) override {
    return blocks_[index](hidden, context);
  }

  at::Tensor leave(const at::Tensor& hidden, const AttentionContext& context) override {
    if (context.cache) {
      return lm_head_(ln_f_(hidden.unflatten(0, {-1, context.length}).select(1, -1))).unsqueeze(1);
    }
    return lm_head_(ln_f_(hidden)).unflatten(0, {-1, context.length});
  }

  std::optional<HeadInput> head_input(const at::Tensor& hidden) override {
    return HeadInput{ln_f_(hidden), {lm_head_->weight}};
  }

  double dropout_;
  nn::Embedding wte_{nullptr};
  nn::Embedding wpe_{nullptr};
  std::vector<Hooked<Gpt2BlockImpl>> blocks_;
  nn::LayerNorm ln_f_{nullptr};
  nn::Linear lm_head_{nullptr};
};

void gpt2_own_keys(Gpt2Config& config, ConfigKeys& keys) {
  keys("vocab_size", config.vocab_size);
  keys("n_embd", config.n_embd);
  keys("n_layer", config.n_layer);
  keys("n_head", config.n_head);
  keys("n_positions", config.n_positions);
  keys("n_inner", config.n_inner);
  keys("layer_norm_epsilon", config.layer_norm_epsilon);
  keys("activation_function", config.activation_function);
  keys("resid_pdrop", config.resid_pdrop);
  keys("embd_pdrop", config.embd_pdrop);
  keys("attn_pdrop", config.attn_pdrop);
  keys("scale_attn_weights", config.scale_attn_weights);
  keys("scale_attn_by_inverse_layer_idx", config.scale_attn_by_inverse_layer_idx);
  keys("rotary_emb_fraction", config.rotary_emb_fraction);
  keys("tie_word_embeddings", config.tie_word_embeddings);
  keys("initializer_range", config.initializer_range);
}

void gpt2_keys(Gpt2Config& config, ConfigKeys& keys) {
  keys.refuse_unless("add_cross_attention", false);
  gpt2_own_keys(config, keys);
  // `transformers` accepts these aliases of GPT-2's own keys, and prefers them.
  for (const auto& [alias, size] :
       {std::pair("hidden_size", &config.n_embd), std::pair("num_hidden_layers", &config.n_layer),
        std::pair("num_attention_heads", &config.n_head),
        std::pair("max_position_embeddings", &config.n_positions)}) {
    keys(alias, *size);
    keys.erase(alias);
  }
  if (std::string type = kRotaryGpt2;
      !keys.is_reading() && (config.rotary_emb_fraction > 0 || config.n_positions == 0)) {
    keys("model_type", type);
  }
}

ModelOutline gpt2_outline(const Gpt2Config& config) {
  check_size("vocab_size", config.vocab_size);
  check_size("n_embd", config.n_embd);
  check_size("n_layer", config.n_layer, kMostLayers);
  check_size("n_head", config.n_head);
  check_size("n_positions", config.n_positions, int64_t{1} << 28, 0);
  check_size("n_inner", config.n_inner.value_or(1));
  check_multiple("n_embd", config.n_embd, "n_head", config.n_head);
  check_fraction("layer_norm_epsilon", config.layer_norm_epsilon);
  check_fraction("resid_pdrop", config.resid_pdrop);
  check_fraction("embd_pdrop", config.embd_pdrop);
  check_fraction("attn_pdrop", config.attn_pdrop);
  check_fraction("rotary_emb_fraction", config.rotary_emb_fraction);
  check_fraction("initializer_range", config.initializer_range);
  check_multiple("the number of rotary channels",
                 rotary_channels(rope_of(config), config.n_embd / config.n_head), "a pair", 2);
  activation_named(config.activation_function, "activation_function");
  const int64_t inner = config.n_inner.value_or(4 * config.n_embd);
  return {.vocab_size = config.vocab_size,
          .width = config.n_embd,
          .heads = config.n_head,
          .inner_width = inner,
          .blocks = config.n_layer,
          .blocks_name = "transformer.h",
          .block_weights = static_cast<double>(config.n_embd) *
                           static_cast<double>(4 * config.n_embd + 2 * inner),
          .has_tied_head = config.tie_word_embeddings,
          .longest_sequence =
              config.n_positions > 0 ? std::optional(config.n_positions) : std::nullopt};
}

}  // namespace

LanguageModel gpt2(const Gpt2Config& config) {
  return std::shared_ptr<LanguageModelImpl>(std::make_shared<Gpt2Impl>(config));
}

ParallelPlan gpt2_plan(const Gpt2Config& config, const PlanOptions& options) {
  const Placement between = options.sequence_parallel ? Placement(Shard(0)) : Replicate();
  const auto gather = PrepareModuleInput({between}, {Replicate()})
                          .recompute_gather(options.recompute == RecomputeMode::Gather);
  const ShardOptions heads{.unit = config.n_embd / config.n_head, .balanced = true};
  const ShardOptions fused{.blocks = 3, .unit = heads.unit, .balanced = true};

  ParallelPlan plan{
      // Token and position embeddings stay Partial, so that one collective at the first block
      // reduces their sum.
      {"transformer.wte", RowwiseParallel().output_layouts(Partial())},
      {"transformer.h.0", PrepareModuleInput({Partial()}, {between})},
      {"transformer.h.*.attn", gather},
      {"transformer.h.*.attn.c_attn", ColwiseParallel().shard_options(fused)},
      {"transformer.h.*.attn.c_proj",
       RowwiseParallel().shard_options(heads).output_layouts(between)},
      {"transformer.h.*.mlp", gather},
      {"transformer.h.*.mlp.c_fc", ColwiseParallel()},
      {"transformer.h.*.mlp.c_proj", RowwiseParallel().output_layouts(between)},
      {"lm_head", gather},
      {"lm_head", ColwiseParallel()},
  };
  if (config.n_positions > 0) {
    plan.emplace_back("transformer.wpe", ColwiseParallel().output_layouts(Partial()));
  }
  if (options.recompute == RecomputeMode::Gather) {
    plan.emplace_back("transformer.h.*.attn", Recompute());
    plan.emplace_back("transformer.h.*.mlp", Recompute());
  }
  if (options.sequence_parallel) {
    plan.emplace_back("transformer.h.*.ln_?", SequenceParallel().sequence_dim(0));
    plan.emplace_back("transformer.ln_f", SequenceParallel().sequence_dim(0));
  }
  return plan;
}

}  // namespace tessera::models

namespace tessera::detail {

KnownFamily gpt2_family() {
  using namespace models;
  return KnownFamily(ModelFamily<Gpt2Config>{
      .model_types = {"gpt2", kRotaryGpt2},
      .architecture = kGpt2Class,
      .keys = gpt2_keys,
      .outline = gpt2_outline,
      .build = gpt2,
      .plan = [](const Gpt2Config& config, int64_t /*degree*/,
                 const PlanOptions& options) { return gpt2_plan(config, options); },
      .names = {.prefix = "transformer.",
                .embedding = "transformer.wte.weight",
                .derived = {".attn.bias", ".attn.masked_bias"},
                .are_blocks_transposed = true}});
}

}  // namespace tessera::detail
