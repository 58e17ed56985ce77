#include <tessera/models/attention.h>
#include <tessera/models/gpt2.h>
#include <tessera/models/rope.h>
#include <tessera/runtime/support/error.h>

namespace tessera::models {
namespace {

using Sequences = LanguageModelImpl::Sequences;

nn::LayerNorm layer_norm(const Gpt2Config& config) {
  return nn::LayerNorm(torch::nn::LayerNormOptions({config.n_embd}).eps(config.layer_norm_epsilon));
}

class Gpt2AttentionImpl : public torch::nn::Module {
 public:
  Gpt2AttentionImpl(const Gpt2Config& config, int64_t layer)
      : heads_(config.n_head),
        dropout_(config.attn_pdrop),
        c_attn_(register_module("c_attn", nn::Linear(config.n_embd, 3 * config.n_embd))),
        c_proj_(register_module("c_proj", nn::Linear(config.n_embd, config.n_embd))) {
    const int64_t head_size = config.n_embd / heads_;
    scale_ = config.scale_attn_weights ? 1 / std::sqrt(static_cast<double>(head_size)) : 1;
    scale_ /= config.scale_attn_by_inverse_layer_idx ? static_cast<double>(layer + 1) : 1;
  }

  at::Tensor forward(const at::Tensor& rows, const Sequences& sequences) {
    auto parts = c_attn_(rows).unflatten(0, {-1, sequences.length}).chunk(3, -1);
    for (size_t part = 0; part < parts.size(); ++part) {
      parts[part] = parts[part].unflatten(-1, {heads_, -1});
      if (sequences.freqs_cis.defined() && part < 2) {
        parts[part] =
            Rotation(sequences.freqs_cis, sequences.length, sequences.position_ids)(parts[part]);
      }
    }
    const auto mixed =
        attend(parts[0], parts[1], parts[2], sequences.mask, is_training() ? dropout_ : 0, scale_);
    return c_proj_(mixed.flatten(2).flatten(0, 1));
  }

 private:
  int64_t heads_;
  double dropout_;
  double scale_;
  nn::Linear c_attn_;
  nn::Linear c_proj_;
};

class Gpt2MlpImpl : public torch::nn::Module {
 public:
  explicit Gpt2MlpImpl(const Gpt2Config& config)
      : activation_(config.activation_function),
        c_fc_(register_module(
            "c_fc", nn::Linear(config.n_embd, config.n_inner.value_or(4 * config.n_embd)))),
        c_proj_(register_module("c_proj", nn::Linear(c_fc_->weight.size(0), config.n_embd))) {}

  at::Tensor forward(const at::Tensor& rows) {
    const auto hidden = c_fc_(rows);
    return c_proj_(activation_ == "relu"
                       ? hidden.relu()
                       : at::gelu(hidden, activation_ == "gelu" ? "none" : "tanh"));
  }

 private:
  std::string activation_;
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

  at::Tensor forward(const at::Tensor& rows, const Sequences& sequences) {
    const auto hidden = rows + at::dropout(attn_(ln_1_(rows), sequences), dropout_, is_training());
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
      : LanguageModelImpl("GPT2LMHeadModel", config), dropout_(config.embd_pdrop) {
    const auto body = register_module("transformer", std::make_shared<Module>("Model"));
    entry_modules_ = {"transformer.wte"};
    exit_modules_ = {"transformer.ln_f", "lm_head"};
    wte_ = body->register_module("wte", nn::Embedding(config.vocab_size, config.n_embd));
    if (config.n_positions > 0) {
      entry_modules_.emplace_back("transformer.wpe");
      wpe_ = body->register_module("wpe", nn::Embedding(config.n_positions, config.n_embd));
    }
    const int64_t head_size = config.n_embd / config.n_head;
    if (const auto channels =
            static_cast<int64_t>(config.rotary_emb_fraction * static_cast<double>(head_size))) {
      rope_.emplace(RopeConfig{}, channels, /*max_positions=*/1);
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

  at::Tensor embed(const at::Tensor& tokens) override { return wte_(tokens); }

 private:
  at::Tensor enter(const at::Tensor& embeddings, const Sequences& sequences) override {
    const int64_t length = sequences.length;
    const auto& position_ids = sequences.position_ids;
    auto hidden = embeddings;
    if (wpe_) {
      TESSERA_CHECK(position_ids.defined() || length <= wpe_->weight.size(0),
                    "GPT-2: a sequence of {} tokens is longer than n_positions ({}).", length,
                    wpe_->weight.size(0));
      hidden = hidden + wpe_(position_ids.defined()
                                 ? position_ids
                                 : at::arange(length, embeddings.options().dtype(at::kLong)));
    }
    return at::dropout(hidden.flatten(0, 1), dropout_, is_training());
  }

  at::Tensor block(size_t index, const at::Tensor& hidden, const Sequences& sequences) override {
    return blocks_[index](hidden, sequences);
  }

  at::Tensor leave(const at::Tensor& hidden, const Sequences& sequences) override {
    return lm_head_(ln_f_(hidden)).unflatten(0, {-1, sequences.length});
  }

  double dropout_;
  nn::Embedding wte_{nullptr};
  nn::Embedding wpe_{nullptr};
  std::vector<Hooked<Gpt2BlockImpl>> blocks_;
  nn::LayerNorm ln_f_{nullptr};
  nn::Linear lm_head_{nullptr};
};

}  // namespace

LanguageModel gpt2(const Gpt2Config& config) {
  return std::shared_ptr<LanguageModelImpl>(std::make_shared<Gpt2Impl>(config));
}

}  // namespace tessera::models
