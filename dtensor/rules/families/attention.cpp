#include <ATen/ATen.h>

#include <tessera/dtensor/rules/rule_table.h>

namespace tessera::detail {
namespace {

constexpr int kBatch = 0;
constexpr int kHeads = 1;

int64_t group_size(const OpCall& call) {
  return call.tensor("query").size(kHeads) / std::max<int64_t>(call.tensor("key").size(kHeads), 1);
}

/// For query heads that are cut across their groups: each gets its own copy of its KV head. So with
/// fewer KV heads than ranks no rank idles, and the gradients of K and V come out Partial.
Tensors with_a_kv_head_each(OpCall& call, Rule::Reduce /*reduced*/) {
  const auto key = call.tensor("key");
  const auto value = call.tensor("value");
  const auto heads = at::arange(call.tensor("query").size(kHeads), key.options().dtype(at::kLong));
  const auto kv_head = heads.floor_divide(group_size(call));
  const bool is_backward = call.has("logsumexp");
  call.set("key", key.index_select(kHeads, kv_head));
  call.set("value", value.index_select(kHeads, kv_head));
  auto results = call.run();
  if (is_backward) {
    for (const auto& [index, original] : {std::pair(1, key), std::pair(2, value)}) {
      if (auto& gradient = results[index]; gradient.defined()) {
        gradient = at::zeros_like(original).index_add(kHeads, kv_head, gradient);
      }
    }
    return results;
  }
  // The results are in place already, with those that are not tensors.
  return {};
}

/// LibTorch has padded the mask's rows for CUDA's efficient kernel. A stand-in or a moved shard has
/// lost that.
void with_aligned_mask(OpCall& call) {
  constexpr int64_t kAlignment = 8;
  const auto mask = call.tensor("attn_bias");
  const auto is_aligned = [](int64_t stride) { return stride % kAlignment == 0; };
  if (mask.stride(-1) != 1 ||
      !std::ranges::all_of(mask.strides().slice(0, mask.dim() - 1), is_aligned)) {
    const int64_t length = mask.size(-1);
    call.set("attn_bias", at::constant_pad_nd(mask, {0, kAlignment - length % kAlignment})
                              .contiguous()
                              .narrow(-1, 0, length));
  }
  call.run();
}

Rule attention(const OpCall& call) {
  const auto query = call.tensor("query");
  // A fused kernel's dropout depends on the shapes that it sees, so it must see the whole.
  if (query.dim() != 4 || (call.has("dropout_p") && call["dropout_p"].toDouble() > 0)) {
    return Rule();
  }
  const int64_t group = group_size(call);
  if (group > 1 && call.is_cut("query", {kHeads}) &&
      !(call.is_cut("key", {kHeads}) && keeps_together(call, "query", kHeads, group))) {
    return Rule::composed(with_a_kv_head_each).keeps_memory_order();
  }
  const Labels queries{{kBatch}, {kHeads, std::max<int64_t>(group, 1)}};
  const Labels keys{{kBatch}, {kHeads}};
  Rule rule = Rule().input("query out logsumexp grad_out grad_out_", queries);
  rule.input("key value", keys).needs_elements().keeps_memory_order();
  for (const char* mask : {"attn_mask", "attn_bias"}) {
    rule.input(
        mask, broadcast_labels(call.tensor(mask), {queries[0], queries[1], {}, {}}, query.sizes()));
  }
  const bool aligns = call.schema().name().find("efficient") != std::string::npos &&
                      call.tensor("attn_bias").defined();
  if (aligns) {
    rule.locally(with_aligned_mask);
  }
  if (!call.has("logsumexp")) {
    return rule.output(queries).output(queries);
  }
  // cuDNN's backward reads its sums as contiguous, whatever their strides.
  if (call.tensor("logsumexp").dim() == 4) {
    rule.locally([](OpCall& local) {
      local.set("logsumexp", local.tensor("logsumexp").contiguous());
      local.run();
    });
  }
  return rule.output(queries).output(keys).output(keys).output(queries);
}

}  // namespace

void add_attention_rules(RuleTable& rule) {
  for (const std::string_view backend :
       {"flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention",
        "fused_attention_overrideable"}) {
    const auto name = "_scaled_dot_product_" + std::string(backend);
    rule(name, attention);
    rule(name + "_backward", attention);
  }
}

}  // namespace tessera::detail
