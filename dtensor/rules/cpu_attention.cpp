#include <ATen/ExpandUtils.h>

#include <tessera/dtensor/rules/cpu_attention.h>
#include <tessera/runtime/kernels/cpu/attention.h>
#include <tessera/runtime/kernels/cpu/choice.h>
#include <tessera/runtime/support/memory_meter.h>

namespace tessera::detail {
namespace {

std::array<int64_t, 4> logit_sizes(const OpCall& call) {
  const auto query = call.tensor("query");
  return {query.size(0), query.size(1), query.size(2), call.tensor("key").size(2)};
}

/// All else is left to LibTorch, to compute or to refuse.
bool suits_own_attention(const OpCall& call) {
  const auto query = call.tensor("query");
  const auto key = call.tensor("key");
  if (key.dim() != 4 || skips_values) {
    return false;
  }
  const auto fits = [&](const char* name, at::IntArrayRef sizes) {
    const auto tensor = call.tensor(name);
    return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && tensor.numel() > 0 &&
           tensor.sizes() == sizes;
  };
  const std::array key_sizes{query.size(0), key.size(1), key.size(2), query.size(3)};
  const auto mask = call.tensor("attn_mask");
  return fits("query", query.sizes()) && fits("key", key_sizes) && fits("value", key_sizes) &&
         query.size(1) % key.size(1) == 0 &&
         (!mask.defined() || (fits("attn_mask", mask.sizes()) &&
                              at::is_expandable_to(mask.sizes(), logit_sizes(call)))) &&
         (!call.has("logsumexp") ||
          (fits("grad_out", query.sizes()) && fits("out", query.sizes()) &&
           fits("logsumexp", query.sizes().slice(0, 3))));
}

void attend_with_own_kernel(OpCall& call) {
  if (!suits_own_attention(call)) {
    call.run();
    return;
  }
  const auto values = [&](const char* name) { return call.tensor(name).resolve_neg(); };
  const auto mask =
      call.has("attn_mask") ? values("attn_mask").expand(logit_sizes(call)) : at::Tensor();
  const auto query = call.tensor("query");
  const double scale = call.has("scale") ? call["scale"].toDouble() : 1 / std::sqrt(query.size(3));
  const CpuAttention attention{.query = values("query"),
                               .key = values("key"),
                               .value = values("value"),
                               .mask = mask,
                               .scale = static_cast<float>(scale),
                               .is_causal = call.flag("is_causal")};
  call.finish(call.has("logsumexp")
                  ? attention.backward(values("grad_out"), values("out"), values("logsumexp"))
                  : attention.forward());
}

}  // namespace

Rule::Kernel faster_attention(const OpCall& call) {
  const bool is_for_cpu = call.schema().name().find("_for_cpu") != std::string::npos;
  // In half precision LibTorch rounds the weights, so ours would not give a plain model's numbers.
  const bool is_fp32 = call.tensor("query").scalar_type() == at::kFloat;
  return is_for_cpu && is_fp32 && CpuKernels::choose().own_softmax ? attend_with_own_kernel
                                                                   : nullptr;
}

}  // namespace tessera::detail
