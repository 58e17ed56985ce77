#include <ATen/ATen.h>
#include <ATen/core/Reduction.h>

#include <tessera/dtensor/rules/indices.h>
#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/runtime/support/text.h>
#include <tessera/runtime/support/values.h>

namespace tessera::detail {
namespace {

using at::Reduction::Mean;
using at::Reduction::None;
using at::Reduction::Sum;

Rule elementwise_loss(const OpCall& call) {
  const int64_t reduction = call["reduction"].toInt();
  if (reduction == None) {
    return Rule("*,*,*,*->*");
  }
  return Rule::composed([reduction](OpCall& global, Rule::Reduce /*reduced*/) {
    global.set("reduction", static_cast<int64_t>(None));
    const auto losses = global.run()[0];
    return Tensors{reduction == Mean ? losses.mean() : losses.sum()};
  });
}

Rule elementwise_loss_backward(const OpCall& call) {
  if (call["reduction"].toInt() != Mean) {
    return Rule::elementwise();
  }
  // The kernel would divide by the size of the shard.
  return Rule::elementwise().locally([count = call.tensor().numel()](OpCall& local) {
    local.set("reduction", static_cast<int64_t>(Sum));
    const auto dtype = local.tensor().scalar_type();
    if (!is_half_precision(dtype)) {
      local.run()[0].div_(count);
      return;
    }
    widen_arguments(local);
    local.finish({local.run()[0].div_(count).to(dtype)});
  });
}

/// The kernel squeezes its operands, so those of different shapes do not broadcast.
RuleFunction if_shaped_alike(Rule (*rule)(const OpCall&)) {
  return [rule](const OpCall& call) {
    return call.tensor().sizes() == call.tensor("target").sizes() ? rule(call) : Rule();
  };
}

int64_t class_dim(const OpCall& call) {
  return call.tensor().dim() > 1 ? 1 : 0;
}

Tensors nll_loss(OpCall& call, Rule::Reduce reduced) {
  const auto self = call.tensor();
  const int64_t dim = class_dim(call);
  const auto target = dim == 0 ? call.tensor("target").squeeze() : call.tensor("target");
  auto expected = self.sizes().vec();
  expected.erase(expected.begin() + dim);
  TORCH_CHECK(target.sizes() == expected, "nll_loss: an input of shape ", self.sizes(),
              " needs a target of shape ", at::IntArrayRef(expected), ", not ", target.sizes());
  TORCH_CHECK(target.scalar_type() == at::kLong || target.scalar_type() == at::kByte,
              "nll_loss: the target must be Long or Byte, not ", target.scalar_type());
  // Compare as int64: in a byte, the usual `ignore_index` of -100 would be class 156.
  const auto ignored = target.to(at::kLong).eq(call["ignore_index"].toInt());
  const auto classes = target.to(at::kLong).masked_fill(ignored, 0);
  auto weights =
      call.has("weight")
          ? reduced(at::embedding(call.tensor("weight").unsqueeze(1), classes)).squeeze(-1)
          : at::ones_like(classes, self.options());
  weights = weights.masked_fill(ignored, 0);
  const auto picked = reduced(self.gather(dim, classes.unsqueeze(dim))).squeeze(dim);
  const auto losses = (-picked * weights).masked_fill(ignored, 0);
  const int64_t reduction = call["reduction"].toInt();
  if (reduction == None && dim == 1) {
    return {losses, self.new_zeros({})};
  }
  const auto total = widened(losses).sum();
  const auto total_weight = widened(weights).sum();
  return {(reduction == Mean ? total / total_weight : total).to(losses.scalar_type()),
          total_weight.to(weights.scalar_type())};
}

Rule nll_loss_backward(const OpCall& call) {
  const int64_t dim = class_dim(call);
  const auto labels = label_dims(call.tensor().dim());
  auto samples = labels;
  samples.erase(samples.begin() + dim);
  Rule rule = Rule().input("self", labels).input("target", samples).input("weight", {labels[dim]});
  rule.input("grad_output", call["reduction"].toInt() == None ? samples : Labels{});
  return rule.output(labels).shape_only("self").needs_elements().locally([dim](OpCall& local) {
    const auto& held = held_region(local, "self")[dim];
    const int64_t classes = global_sizes(local, "self")[dim];
    if (count(held) < classes) {
      // Other ranks' classes are ignored here.
      const auto target = local.tensor("target").to(at::kLong);
      const auto ignored = target.eq(local["ignore_index"].toInt());
      local.set(
          "target",
          local_positions(target.masked_fill(ignored, 0), held, classes).masked_fill_(ignored, -1));
      local.set("ignore_index", int64_t{-1});
    }
    local.run();
  });
}

}  // namespace

void add_loss_rules(RuleTable& rule) {
  for (const auto& name : split("mse_loss smooth_l1_loss huber_loss soft_margin_loss")) {
    rule(name, elementwise_loss);
    rule(name + "_backward", elementwise_loss_backward);
  }
  rule("binary_cross_entropy", if_shaped_alike(elementwise_loss));
  rule("binary_cross_entropy_backward", if_shaped_alike(elementwise_loss_backward));
  rule("binary_cross_entropy_with_logits", elementwise_loss);
  rule("nll_loss_forward nll_loss2d_forward", Rule::composed(nll_loss));
  rule("nll_loss_backward nll_loss2d_backward", nll_loss_backward);
}

}  // namespace tessera::detail
