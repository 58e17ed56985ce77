#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <tessera/plans/styles/layer_form.h>

namespace tessera::detail {
namespace {

template <typename First, typename... Others>
std::optional<LayerForm> form_of_convolution(const torch::nn::Module& module) {
  if (const auto* layer = dynamic_cast<const First*>(&module)) {
    return LayerForm{.weight = layer->weight,
                     .bias = layer->bias,
                     .output_dim = layer->options.transposed() ? 1 : 0,
                     .groups = layer->options.groups()};
  }
  if constexpr (sizeof...(Others) > 0) {
    return form_of_convolution<Others...>(module);
  } else {
    return std::nullopt;
  }
}

}  // namespace

std::optional<LayerForm> form_of_layer(const torch::nn::Module& module) {
  using namespace torch::nn;
  if (const auto* own = dynamic_cast<const MayBeLayer*>(&module)) {
    return own->layer_form();
  }
  // A tied layer's weight is a parameter of another module.
  if (const auto* linear = module.as<Linear>()) {
    return LayerForm{.weight = linear->weight, .bias = linear->bias};
  }
  if (module.as<Embedding>() != nullptr || module.as<EmbeddingBag>() != nullptr) {
    return LayerForm{.weight = own_tensor(module, "weight"), .output_dim = 1, .is_table = true};
  }
  return form_of_convolution<Conv1dImpl, Conv2dImpl, Conv3dImpl, ConvTranspose1dImpl,
                             ConvTranspose2dImpl, ConvTranspose3dImpl>(module);
}

at::Tensor own_tensor(const torch::nn::Module& module, const std::string& name) {
  for (const auto& tensors :
       {module.named_parameters(/*recurse=*/false), module.named_buffers(/*recurse=*/false)}) {
    if (const auto* found = tensors.find(name)) {
      return *found;
    }
  }
  return {};
}

bool is_multihead_attention(const torch::nn::Module& module) {
  return module.named_children().contains("out_proj") &&
         (own_tensor(module, "in_proj_weight").defined() ||
          own_tensor(module, "q_proj_weight").defined());
}

ShardOptions whole_heads(const torch::nn::Module& attention) {
  const auto* stock = attention.as<torch::nn::MultiheadAttention>();
  return stock != nullptr ? ShardOptions{.unit = stock->head_dim, .balanced = true}
                          : ShardOptions{};
}

bool is_batch_norm(const torch::nn::Module& module) {
  return own_tensor(module, "running_mean").defined() ||
         module.name().starts_with("torch::nn::BatchNorm");
}

}  // namespace tessera::detail
