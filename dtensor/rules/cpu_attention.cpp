#include <tessera/dtensor/kernels/attention.h>
#include <tessera/dtensor/kernels/choice.h>
#include <tessera/dtensor/rules/cpu_attention.h>
#include <tessera/dtensor/support/memory_meter.h>

namespace tessera::detail {
namespace {

/// All else is left to LibTorch, to compute or to refuse.
bool suits_own_attention(const OpCall& call) {
  const auto query = call.tensor("query");
  const auto key = call.tensor("key");
  const auto has_sizes = [&](const char* name, at::IntArrayRef sizes) {
    const auto tensor = call.tensor(name);
    return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && !tensor.is_neg() &&
           tensor.numel() > 0 && tensor.sizes() == sizes;
  };
  if (key.dim() != 4 || call.has("attn_mask") || skips_values) {
    return false;
  }
  const std::array key_sizes{query.size(0), key.size(1), key.size(2), query.size(3)};
  return has_sizes("query", query.sizes()) && has_sizes("key", key_sizes) &&
         has_sizes("value", key_sizes) && query.size(1) % key.size(1) == 0 &&
         (!call.has("logsumexp") ||
          (has_sizes("grad_out", query.sizes()) && has_sizes("out", query.sizes()) &&
           has_sizes("logsumexp", query.sizes().slice(0, 3))));
}

void attend_with_own_kernel(OpCall& call) {
  if (!suits_own_attention(call)) {
    call.run();
    return;
  }
  const auto query = call.tensor("query");
  const double scale = call.has("scale") ? call["scale"].toDouble() : 1 / std::sqrt(query.size(3));
  const CpuAttention attention{query, call.tensor("key"), call.tensor("value"),
                               static_cast<float>(scale), call.flag("is_causal")};
  call.finish(call.has("logsumexp")
                  ? attention.backward(call.tensor("grad_out"), call.tensor("out"),
                                       call.tensor("logsumexp"))
                  : attention.forward());
}

}  // namespace

Rule::Kernel faster_attention(const OpCall& call) {
  const bool is_for_cpu = call.schema().name().find("_for_cpu") != std::string::npos;
  return is_for_cpu && CpuKernels::choose().uses_own ? attend_with_own_kernel : nullptr;
}

}  // namespace tessera::detail
