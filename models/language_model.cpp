#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/rules/random_field.h>
#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/support/random.h>
#include <tessera/models/language_model.h>

namespace tessera::models {
namespace {

/// A plain parameter gets the values that a deferred one would.
void draw(const std::string& name, const at::Tensor& parameter, double deviation) {
  const RandomStream stream(name);
  if (is_distributed_tensor(parameter)) {
    parameter.normal_(0, deviation);
    return;
  }
  const auto sizes = parameter.sizes().vec();
  detail::fill_random(parameter, detail::whole_region(sizes), sizes, detail::next_random_key(), 0,
                      detail::normal_quantile(0, deviation));
}

}  // namespace

LanguageModelImpl::LanguageModelImpl(std::string name, ModelConfig config)
    : Module(std::move(name)), config_(std::move(config)) {
  validate(config_);
}

at::Tensor LanguageModelImpl::forward(const at::Tensor& tokens, const at::Tensor& attention_mask,
                                      const at::Tensor& position_ids) {
  TESSERA_CHECK(tokens.dim() == 2, "{}: tokens must be [batch, length], not {}.", name(),
                tokens.sizes().vec());
  return forward_embeddings(embed(tokens), attention_mask, position_ids);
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
