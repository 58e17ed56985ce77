#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/runtime/support/values.h>

namespace tessera::detail {
namespace {

using SoftmaxFormula = at::Tensor (*)(const OpCall& call, int64_t dim, Rule::Reduce reduced);

/// Runs on the shards while "dim" is whole. Otherwise only its statistics are exchanged.
RuleFunction along_dim(const char* first, const char* names, SoftmaxFormula formula) {
  return [=](const OpCall& call) {
    const auto operand = call.tensor(first);
    const int64_t dim = call.dim(operand.dim());
    if (operand.numel() > 0 && (call.is_cut(first, {dim}) || call.is_cut("grad_output", {dim}))) {
      return Rule::composed(
          [=](OpCall& global, auto reduced) { return Tensors{formula(global, dim, reduced)}; });
    }
    const auto labels = label_dims(operand.dim(), {dim});
    return Rule().input(names, labels).output(labels);
  };
}

template <bool kLog>
at::Tensor softmax(const OpCall& call, int64_t dim, Rule::Reduce reduced) {
  const auto wide = widened(reduced(call.tensor()));
  const auto shifted = wide - reduced(wide.amax(dim, true));
  const auto weights = shifted.exp();
  const auto total = reduced(weights.sum(dim, true));
  const auto result = kLog ? shifted - total.log() : weights / total;
  return call.flag("half_to_float") ? result : result.to(call.tensor().scalar_type());
}

template <bool kLog>
at::Tensor softmax_backward(const OpCall& call, int64_t dim, Rule::Reduce reduced) {
  const auto gradient = widened(reduced(call.tensor("grad_output")));
  const auto output = widened(call.tensor("output"));
  const auto result = kLog ? gradient - output.exp() * reduced(gradient.sum(dim, true))
                           : output * (gradient - reduced((gradient * output).sum(dim, true)));
  return result.to(call["input_dtype"].toScalarType());
}

/// Layer and RMS norm: rows may be sharded, and the weights' gradients are summed over them.
Rule row_norm(const OpCall& call) {
  const int64_t normalized = std::ssize(call.integers("normalized_shape"));
  const auto rows = label_dims(std::max<int64_t>(call.tensor("input").dim() - normalized, 0));
  Rule rule = Rule().input("input grad_out mean rstd", rows).output(rows).needs_elements();
  for (size_t output = 1; output < call.schema().returns().size(); ++output) {
    rule.output(call.has("grad_out") ? Labels{} : rows);
  }
  return rule;
}

/// A rank may hold some samples, or whole groups of channels.
Rule group_norm(const OpCall& call) {
  const int64_t channels = call["C"].toInt();
  const int64_t groups = call["group"].toInt();
  const bool has_groups = groups > 0 && channels >= groups && channels % groups == 0;
  const Label channel = has_groups ? Label{'g', channels / groups} : Label{};
  const Labels values{{'n'}, channel};
  const Labels statistics{{'n'}, {channel.id}};
  Rule rule = Rule().input("input grad_out", values).input("mean rstd", statistics);
  const Labels others = call.has("grad_out") ? Labels{channel} : statistics;
  rule.input("weight bias", {channel}).output(values).output(others).output(others);
  return rule.needs_elements().locally([channels, channel](OpCall& local) {
    local.set("N", local.tensor("input").size(0));
    if (const int64_t held = local.tensor("input").size(1); channel.id >= 0 && held != channels) {
      local.set("C", held);
      local.set("group", held / channel.scale);
    }
    // The backward kernel reads the gradient as if it had the input's strides.
    for (const char* name : {"input", "grad_out"}) {
      if (local.has(name)) {
        local.set(name, local.tensor(name).contiguous());
      }
    }
    local.run();
  });
}

/// All dims but the channels, and the shape of one value a channel.
struct BatchDims {
  explicit BatchDims(const at::Tensor& input)
      : dims(all_dims(input.dim())), channel_shape(input.dim(), 1) {
    std::erase(dims, 1);
    channel_shape.at(1) = input.size(1);
  }
  at::Tensor spread(const at::Tensor& values) const { return values.reshape(channel_shape); }

  Sizes dims;
  Sizes channel_shape;
};

/// Statistics are in the parameters' type where that is wider than the input's.
at::ScalarType statistics_type(const OpCall& call) {
  for (const char* name : {"weight", "running_mean"}) {
    if (call.has(name)) {
      return call.tensor(name).scalar_type();
    }
  }
  return call.tensor("input").scalar_type();
}

Tensors batch_norm_over_ranks(OpCall& call, Rule::Reduce reduced) {
  const auto input = widened(reduced(call.tensor("input")));
  const BatchDims batch(input);
  const auto [variance, mean] = at::var_mean(input, batch.dims, /*correction=*/0);
  const auto inverse_std = (variance + call["eps"].toDouble()).rsqrt();
  const auto scale = call.has("weight") ? inverse_std * call.tensor("weight") : inverse_std;
  auto output = (input - batch.spread(mean)) * batch.spread(scale);
  if (call.has("bias")) {
    output = output + batch.spread(call.tensor("bias"));
  }
  if (call.has("running_mean")) {
    const double momentum = call["momentum"].toDouble();
    const double count = static_cast<double>(input.numel()) / static_cast<double>(input.size(1));
    call.tensor("running_mean").mul_(1 - momentum).add_(mean, momentum);
    call.tensor("running_var").mul_(1 - momentum).add_(variance, momentum * count / (count - 1));
  }
  const auto dtype = statistics_type(call);
  return {output.to(call.tensor("input").scalar_type()), mean.to(dtype), inverse_std.to(dtype)};
}

Tensors batch_norm_backward_over_ranks(OpCall& call, Rule::Reduce reduced) {
  const auto input = widened(reduced(call.tensor("input")));
  const auto gradient = widened(reduced(call.tensor("grad_out")));
  const BatchDims batch(input);
  const auto inverse_std = call.tensor("save_invstd");
  const auto normalized =
      (input - batch.spread(call.tensor("save_mean"))) * batch.spread(inverse_std);
  const auto sums =
      reduced(at::stack({(gradient * normalized).sum(batch.dims), gradient.sum(batch.dims)}));
  const auto means = sums / (input.numel() / input.size(1));
  const auto scale = call.has("weight") ? inverse_std * call.tensor("weight") : inverse_std;
  const auto result = (gradient - batch.spread(means[1]) - normalized * batch.spread(means[0])) *
                      batch.spread(scale);
  const auto wanted = call["output_mask"].toBoolList();
  const auto dtype = statistics_type(call);
  return {wanted[0] ? result.to(call.tensor("input").scalar_type()) : at::Tensor(),
          wanted[1] ? sums[0].to(dtype, false, /*copy=*/true) : at::Tensor(),
          wanted[2] ? sums[1].to(dtype, false, /*copy=*/true) : at::Tensor()};
}

/// In evaluation the kernel's saved statistics are empty on some devices, so they cannot follow
/// sharded channels. This formula, for both directions, uses the running statistics alone.
Tensors batch_norm_as_evaluated(OpCall& call, Rule::Reduce reduced) {
  const auto input = widened(reduced(call.tensor("input")));
  const BatchDims batch(input);
  const auto inverse_std = (widened(call.tensor("running_var")) + call["eps"].toDouble()).rsqrt();
  const auto scale = call.has("weight") ? inverse_std * call.tensor("weight") : inverse_std;
  const auto centred = input - batch.spread(call.tensor("running_mean"));
  const auto own_dtype = call.tensor("input").scalar_type();
  const auto dtype = statistics_type(call);
  if (!call.has("grad_out")) {
    const auto scaled = centred * batch.spread(scale);
    const auto output = call.has("bias") ? scaled + batch.spread(call.tensor("bias")) : scaled;
    return {output.to(own_dtype), output.new_empty({0}, dtype), output.new_empty({0}, dtype)};
  }
  const auto gradient = widened(reduced(call.tensor("grad_out")));
  const auto wanted = call["output_mask"].toBoolList();
  return {wanted[0] ? (gradient * batch.spread(scale)).to(own_dtype) : at::Tensor(),
          wanted[1] ? ((gradient * centred).sum(batch.dims) * inverse_std).to(dtype) : at::Tensor(),
          wanted[2] ? gradient.sum(batch.dims).to(dtype) : at::Tensor()};
}

bool has_cut_channels(const OpCall& call) {
  return call.is_cut("input", {1}) || call.is_cut("grad_out", {1}) ||
         std::ranges::any_of(std::array{"weight", "bias", "running_mean", "running_var"},
                             [&](const char* name) { return call.is_cut(name, {0}); });
}

Rule batch_norm(const OpCall& call) {
  const auto input = call.tensor("input");
  const bool is_backward = call.has("grad_out");
  const bool trains = call.flag(is_backward ? "train" : "training");
  const auto dims = BatchDims(input).dims;
  const auto in_order = [&](Rule rule) {
    const bool is_channels_last = input.suggest_memory_format() != at::MemoryFormat::Contiguous;
    return is_channels_last ? rule.keeps_memory_order() : rule;
  };
  // The kernel would gather the input to fit whole running statistics. The formula gathers only
  // what it adds to them.
  const bool has_whole_statistics = !is_backward && call.has("running_mean") &&
                                    call.is_cut("input", {1}) && !call.is_cut("running_mean", {0});
  if (trains && input.numel() > 0 &&
      (call.is_cut("input", dims) || call.is_cut("grad_out", dims) || has_whole_statistics)) {
    return in_order(
        Rule::composed(is_backward ? batch_norm_backward_over_ranks : batch_norm_over_ranks));
  }
  const bool can_evaluate = !trains && call.has("running_mean") && call.has("running_var");
  if (can_evaluate && has_cut_channels(call)) {
    return in_order(Rule::composed(batch_norm_as_evaluated));
  }
  const auto labels = label_dims(input.dim(), trains ? dims : can_evaluate ? Sizes{} : Sizes{1});
  const Labels channel{labels[1]};
  Rule rule = in_order(Rule().input("input grad_out", labels).output(labels));
  rule.input("weight bias running_mean running_var save_mean save_invstd", channel);
  if (trains || is_backward) {
    rule.output(channel).output(channel);
  }
  return rule.needs_elements().mutates(trains && !is_backward ? "running_mean running_var" : "");
}

}  // namespace

void add_normalization_rules(RuleTable& rule) {
  rule("_softmax", along_dim("self", "self", softmax<false>));
  rule("_log_softmax", along_dim("self", "self", softmax<true>));
  rule("_softmax_backward_data",
       along_dim("output", "grad_output output", softmax_backward<false>));
  rule("_log_softmax_backward_data",
       along_dim("output", "grad_output output", softmax_backward<true>));
  rule("native_layer_norm native_layer_norm_backward _fused_rms_norm_backward", row_norm);
  // Only CUDA has a kernel. Elsewhere RMS norm is made of pointwise ops and a mean.
  rule("_fused_rms_norm", row_norm);
  rule("native_group_norm native_group_norm_backward", group_norm);
  rule("native_batch_norm native_batch_norm_backward _native_batch_norm_legit", batch_norm);
}

}  // namespace tessera::detail
