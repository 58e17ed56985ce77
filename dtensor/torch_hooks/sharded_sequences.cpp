#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>

#include <tessera/dtensor/ops/blockwise_attention.h>
#include <tessera/dtensor/torch_hooks/interception.h>

// A program's own call of `scaled_dot_product_attention` on a sharded sequence. LibTorch's fused
// kernels do not know where a rank's queries lie in the sequence, so their rule gathers the
// queries.
namespace tessera::detail {
namespace {

/// Whether `attend_blockwise` takes the call. Any other is left to LibTorch, to compute or to
/// refuse. Its unfused form draws the dropout, gives a mask's gradient and a second derivative.
bool suits_blockwise(const OpCall& call) {
  const auto query = call.tensor("query");
  const auto key = call.tensor("key");
  const auto value = call.tensor("value");
  const auto mask = call.tensor("attn_mask");
  const auto is_alike = [&](const at::Tensor& other) {
    return other.dim() == query.dim() && other.dtype() == query.dtype() && other.numel() > 0 &&
           other.device() == query.device() && other.size(0) == query.size(0);
  };
  if (query.dim() > 4 || !query.is_floating_point() || !is_alike(query) || !is_alike(key) ||
      !is_alike(value) || call["dropout_p"].toDouble() != 0 ||
      !at::globalContext().userEnabledFlashSDP()) {
    return false;
  }
  auto logits = query.sizes().vec();
  logits.back() = key.size(-2);
  const bool fits_mask =
      !mask.defined() ||
      (!call.flag("is_causal") && !mask.requires_grad() && mask.device() == query.device() &&
       (mask.scalar_type() == at::kBool || mask.dtype() == query.dtype()) &&
       at::is_expandable_to(mask.sizes(), logits));
  return fits_mask && key.size(-1) == query.size(-1) && key.size(-2) == value.size(-2) &&
         key.size(-3) == value.size(-3) &&
         (call.flag("enable_gqa") ? query.size(-3) % key.size(-3) == 0
                                  : query.size(-3) == key.size(-3)) &&
         (!call.flag("is_causal") || query.size(-2) == key.size(-2));
}

at::Tensor attend_on_own_queries(const OpCall& call) {
  const auto query = call.tensor("query");
  const bool has_heads = query.dim() == 4;
  const auto by_token = [&](const char* name) {
    return has_heads ? call.tensor(name).transpose(1, 2) : call.tensor(name).unsqueeze(2);
  };
  auto bias = call.tensor("attn_mask");
  while (bias.defined() && bias.dim() < 4) {
    bias = bias.unsqueeze(!has_heads && bias.dim() == 3 ? 1 : 0);
  }
  if (bias.defined() && bias.scalar_type() == at::kBool) {
    bias = at::zeros_like(bias, query.scalar_type()).masked_fill_(bias.logical_not(), -INFINITY);
  }
  const double scale = call["scale"].toOptional<double>().value_or(1 / std::sqrt(query.size(-1)));
  const auto output =
      attend_blockwise(by_token("query"), by_token("key"), by_token("value"),
                       {.scale = scale, .is_causal = call.flag("is_causal"), .bias = bias});
  if (!has_heads) {
    return output.squeeze(2);
  }
  // LibTorch's result lies in memory as the query does, which decides what `view` allows.
  const bool has_heads_inside =
      query.stride(1) < query.stride(2) && output.size(3) == query.size(3);
  return has_heads_inside ? output.transpose(1, 2) : output.transpose(1, 2).contiguous();
}

}  // namespace

void intercept_sharded_sequences() {
  intercept("scaled_dot_product_attention", [](const BoundCall& call) {
    const auto query = call.tensor("query");
    if (state_of(query) == nullptr || query.dim() < 3 ||
        lasting_cuts(query).cuts_of(query.dim() - 2).empty() ||
        !is_on_one_grid(call, *state_of(query)->spec)) {
      return Tensors{};
    }
    if (suits_blockwise(call)) {
      return Tensors{attend_on_own_queries(call)};
    }
    auto arguments = call.arguments();
    for (auto& keys : std::span(arguments).subspan(1, 2)) {
      const auto tensor = keys.toTensor();
      keys = tensor.dim() < 2 ? tensor : gathered_at_each_use(tensor, tensor.dim() - 2);
    }
    call.op().callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, arguments);
    return Tensors{arguments[0].toTensor()};
  });
}

}  // namespace tessera::detail
