#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>

#include <tessera/runtime/kernels/cpu/attention.h>
#include <tessera/runtime/kernels/cpu/choice.h>
#include <tessera/runtime/kernels/cpu/kernels.h>
#include <tessera/runtime/kernels/cpu/query_block.h>
#include <tessera/runtime/support/parallel.h>

namespace tessera::detail {
namespace {

/// An empty tensor shaped as `like`, but stored as [batch, length, heads, size], as the gradients
/// of LibTorch's kernel are.
at::Tensor with_heads_inside(const at::Tensor& like) {
  return like.new_empty({like.size(0), like.size(2), like.size(1), like.size(3)}).transpose(1, 2);
}

std::array<int64_t, 4> logit_sizes(const AttentionArguments& call) {
  return {call.query.size(0), call.query.size(1), call.query.size(2), call.key.size(2)};
}

/// Whether our kernel takes this call. Any other is left to LibTorch, to compute or to refuse. In
/// half precision LibTorch rounds the attention weights, so ours would give other numbers.
bool suits_own_attention(const AttentionArguments& call) {
  const auto& query = call.query;
  const auto& key = call.key;
  if (query.dim() != 4 || key.dim() != 4) {
    return false;
  }
  const auto fits = [](const at::Tensor& tensor, at::IntArrayRef sizes) {
    return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && tensor.numel() > 0 &&
           tensor.sizes() == sizes;
  };
  const std::array key_sizes{query.size(0), key.size(1), key.size(2), query.size(3)};
  const auto& mask = call.mask;
  return fits(query, query.sizes()) && fits(key, key_sizes) && fits(call.value, key_sizes) &&
         query.size(1) % key.size(1) == 0 &&
         (!mask.defined() ||
          (fits(mask, mask.sizes()) && at::is_expandable_to(mask.sizes(), logit_sizes(call)))) &&
         (!call.logsumexp.defined() ||
          (fits(call.gradient, query.sizes()) && fits(call.output, query.sizes()) &&
           fits(call.logsumexp, query.sizes().slice(0, 3)))) &&
         CpuKernels::choose().prefers_own;
}

Tensors attend_with_own_kernel(const AttentionArguments& call) {
  const CpuAttention attention{
      .query = call.query.resolve_neg(),
      .key = call.key.resolve_neg(),
      .value = call.value.resolve_neg(),
      .mask = call.mask.defined() ? call.mask.resolve_neg().expand(logit_sizes(call)) : call.mask,
      .scale = static_cast<float>(call.scale.value_or(1 / std::sqrt(call.query.size(3)))),
      .is_causal = call.is_causal};
  return call.logsumexp.defined()
             ? attention.backward(call.gradient.resolve_neg(), call.output.resolve_neg(),
                                  call.logsumexp.resolve_neg())
             : attention.forward();
}

}  // namespace

void add_cpu_attention(KernelTable& table) {
  table.attention.add(at::kCPU, {attend_with_own_kernel, suits_own_attention});
}

Tensors CpuAttention::forward() const {
  const bool keeps_order = query.is_non_overlapping_and_dense() && query.stride(3) == 1;
  const auto output = keeps_order ? at::empty_like(query) : with_heads_inside(query);
  const auto logsumexp = with_heads_inside(query.slice(3, 0, 1));
  const int64_t kv_heads = key.size(1);
  const int64_t blocks = QueryBlock::count(*this);
  for_each_task(query.size(0) * kv_heads * blocks, [&](int64_t task) {
    // Under a causal mask later queries see more keys. Early and late blocks take turns, so that
    // each thread's run of tasks is about as much work as another's.
    const int64_t turn = task % blocks;
    const int64_t index = turn % 2 == 0 ? turn / 2 : blocks - 1 - turn / 2;
    const int64_t head = task / blocks;
    QueryBlock{*this, head / kv_heads, head % kv_heads, index}.forward(output, logsumexp);
  });
  return {output, logsumexp.squeeze(3)};
}

Tensors CpuAttention::backward(const at::Tensor& gradient, const at::Tensor& output,
                               const at::Tensor& logsumexp) const {
  const QueryBlock::Gradients all{.of_output = gradient,
                                  .output = output,
                                  .logsumexp = logsumexp.unsqueeze(3),
                                  .of_query = with_heads_inside(query),
                                  .of_key = with_heads_inside(key).zero_(),
                                  .of_value = with_heads_inside(value).zero_()};
  const int64_t kv_heads = key.size(1);
  // The blocks of one KV head add to the same key and value gradients, so they share a thread.
  for_each_task(query.size(0) * kv_heads, [&](int64_t head) {
    for (int64_t index = 0; index < QueryBlock::count(*this); ++index) {
      QueryBlock{*this, head / kv_heads, head % kv_heads, index}.backward(all);
    }
  });
  return {all.of_query, all.of_key, all.of_value};
}

}  // namespace tessera::detail
