#pragma once

#include <tessera/dtensor/placement.h>
#include <tessera/plans/extension.h>

// What the column and row styles know of each kind of module.
namespace tessera::detail {

/// Nothing unless the module is known to be one product, convolution or lookup.
std::optional<LayerForm> form_of_layer(const torch::nn::Module& module);

/// A parameter or buffer of the module itself. Undefined if it has none of that name.
at::Tensor own_tensor(const torch::nn::Module& module, const std::string& name);

/// Whether the module has the parameters of LibTorch's or PyTorch's MultiheadAttention.
bool is_multihead_attention(const torch::nn::Module& module);
/// Keeps its heads whole. Their size is known only for LibTorch's own class.
ShardOptions whole_heads(const torch::nn::Module& attention);

bool is_batch_norm(const torch::nn::Module& module);

}  // namespace tessera::detail
