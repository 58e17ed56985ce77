#include <tessera/dtensor/extension.h>
#include <tessera/models/attention.h>
#include <tessera/models/language_model.h>
#include <tessera/runtime/random.h>
#include <tessera/runtime/support/error.h>

namespace tessera::models {
namespace {

/// A plain parameter gets the values that a deferred one would.
void draw(const std::string& name, const at::Tensor& parameter, double deviation) {
  const RandomStream stream(name);
  detail::draw_normal(parameter, 0, deviation);
}

}  // namespace

LanguageModelImpl::LanguageModelImpl(std::string name, ModelConfig config)
    : Module(std::move(name)), config_(std::move(config)) {
  detail::validate(config_);
}

at::Tensor LanguageModelImpl::forward(const at::Tensor& tokens, const at::Tensor& attention_mask,
                                      const at::Tensor& position_ids) {
  TESSERA_CHECK(tokens.dim() == 2, "{}: tokens must be [batch, length], not {}.", name(),
                tokens.sizes().vec());
  return forward_embeddings(embed(tokens), attention_mask, position_ids);
}

LanguageModelImpl::Sequences LanguageModelImpl::describe(const at::Tensor& input,
                                                         const at::Tensor& attention_mask,
                                                         const at::Tensor& position_ids) {
  const int64_t length = input.size(1);
  return {length, causal_mask(attention_mask), position_ids,
          rope_ ? (*rope_)(length, position_ids, input.device()) : at::Tensor()};
}

at::Tensor LanguageModelImpl::run_segment(size_t index, const at::Tensor& hidden,
                                          const Sequences& sequences) {
  if (index == 0) {
    return enter(hidden, sequences);
  }
  return index <= layers_.size() ? block(index - 1, hidden, sequences) : leave(hidden, sequences);
}

at::Tensor LanguageModelImpl::forward_embeddings(const at::Tensor& embeddings,
                                                 const at::Tensor& attention_mask,
                                                 const at::Tensor& position_ids) {
  const auto sequences = describe(embeddings, attention_mask, position_ids);
  const uint64_t key = detail::peek_random_key();
  const uint64_t keys_before = detail::count_random_keys();
  const auto part = detail::random_state().part;
  auto hidden = embeddings;
  for (size_t index = 0; index < layers_.size() + 2; ++index) {
    const detail::SegmentStream stream(key, index,
                                       part.samples > 0 ? part : BatchPart{0, embeddings.size(0)});
    hidden = run_segment(index, hidden, sequences);
  }
  // A pass that draws nothing must leave the generator as it is, for the program's own draws.
  if (detail::count_random_keys() != keys_before) {
    detail::next_random_key();
  }
  return hidden;
}

Chain LanguageModelImpl::chain() {
  Chain chain{{entry_modules_}};
  for (int64_t index = 0; index < std::ssize(layers_); ++index) {
    chain.push_back({{block_name(config_, index)}});
  }
  chain.push_back({exit_modules_});
  const auto self = std::static_pointer_cast<LanguageModelImpl>(shared_from_this());
  const auto sequences = std::make_shared<Sequences>();
  for (size_t index = 0; index < chain.size(); ++index) {
    chain[index].forward = [=](const at::Tensor& activation, const at::Tensor& tokens) {
      if (sequences->length != tokens.size(1)) {
        *sequences = self->describe(tokens, {}, {});
      }
      return self->run_segment(index, index == 0 ? self->embed(activation) : activation,
                               *sequences);
    };
  }
  return chain;
}

std::string block_name(const ModelConfig& config, int64_t index) {
  return fmt::format("{}.{}",
                     std::holds_alternative<Gpt2Config>(config) ? "transformer.h" : "model.layers",
                     index);
}

int64_t block_count(const ModelConfig& config) {
  return std::visit(
      [](const auto& known) {
        if constexpr (requires { known.n_layer; }) {
          return known.n_layer;
        } else {
          return known.num_hidden_layers;
        }
      },
      config);
}

int64_t LanguageModelImpl::vocab_size() const {
  return std::visit([](const auto& config) { return config.vocab_size; }, config_);
}

nn::Linear LanguageModelImpl::register_head(const nn::Embedding& embedding, bool is_tied) {
  const auto& table = embedding->weight;
  return register_module(
      "lm_head",
      is_tied ? nn::tied_linear(table)
              : nn::Linear(torch::nn::LinearOptions(table.size(1), table.size(0)).bias(false)));
}

void LanguageModelImpl::initialize(double deviation) {
  const at::NoGradGuard no_grad;
  for (const auto& parameter : named_parameters()) {
    if (parameter.key().ends_with(".bias")) {
      parameter->zero_();
    } else if (parameter->dim() == 2) {
      draw(parameter.key(), *parameter, deviation);
    } else if (parameter.key().find(".lambda_") != std::string::npos) {
      draw(parameter.key(), *parameter, 0.1);
    }
  }
}

}  // namespace tessera::models
