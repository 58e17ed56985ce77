#include <ATen/ATen.h>

#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/runtime/support/text.h>

namespace tessera::detail {
namespace {

/// In backward, an argument gives the size of the bias, which is that of this rank's channels.
void run_with_own_bias(OpCall& local) {
  if (local.has("bias_sizes")) {
    local.set("bias_sizes", Sizes{local.tensor("grad_output").size(1)});
  }
  local.run();
}

/// A rank may hold whole groups of channels, and then runs a convolution with fewer groups.
Rule grouped_convolution(const OpCall& call, bool is_backward) {
  const int64_t groups = call["groups"].toInt();
  const auto input = call.tensor("input");
  const auto weight = call.tensor("weight");
  // The op's own kernel reports such arguments.
  if (groups < 1 || weight.dim() < 3 || input.dim() != weight.dim() || weight.numel() == 0 ||
      input.size(1) < groups || weight.size(0) < groups) {
    return Rule();
  }
  const int64_t group_inputs = input.size(1) / groups;
  const Label weights{'g', weight.size(0) / groups};
  const Label outputs{'g', call.flag("transposed") ? weight.size(1) : weights.scale};
  const Labels inputs{{'b'}, {'g', group_inputs}};
  Rule rule = Rule().input("input", inputs).input("weight", {weights}).input("bias", {outputs});
  if (is_backward) {
    rule.input("grad_output", {{'b'}, outputs}).output(inputs).output({weights}).output({outputs});
  } else {
    rule.output({{'b'}, outputs});
  }
  return rule.needs_elements().locally([group_inputs](OpCall& local) {
    local.set("groups", local.tensor("input").size(1) / group_inputs);
    run_with_own_bias(local);
  });
}

Rule convolution(const OpCall& call) {
  if (call["groups"].toInt() != 1) {
    return grouped_convolution(call, /*is_backward=*/false);
  }
  return Rule(call.flag("transposed") ? "bi,io,o->bo" : "bi,oi,o->bo")
      .adds("bias")
      .needs_elements();
}

Rule convolution_backward(const OpCall& call) {
  if (call["groups"].toInt() != 1) {
    return grouped_convolution(call, /*is_backward=*/true);
  }
  Rule rule(call.flag("transposed") ? "bo,bi,io->bi,io,o" : "bo,bi,oi->bi,oi,o");
  return rule.independent(2, 'i').needs_elements().locally(run_with_own_bias);
}

/// Ops on the last `spatial` dims, which must be whole. The batch and the channels may be cut.
RuleFunction over_space(int64_t spatial) {
  return [spatial](const OpCall& call) {
    const auto first = operands_of(call).at(0).tensor;
    const auto labels = label_dims(std::max<int64_t>(first.dim() - spatial, 0));
    Rule rule = Rule().input("self grad_output indices", labels).needs_elements();
    for (size_t output = 0; output < call.schema().returns().size(); ++output) {
      rule.output(labels);
    }
    if (!call.has("input_size")) {
      return rule;
    }
    return rule.locally([](OpCall& local) {
      auto sizes = local.integers("input_size");
      std::copy_n(local.tensor("grad_output").sizes().begin(), 2, sizes.begin());
      local.set("input_size", sizes);
      local.run();
    });
  };
}

/// For an op whose input has a batch dim only if it has `ndim` dims. Only the batch may be sharded.
RuleFunction of_batches(int64_t ndim) {
  return [ndim](const OpCall& call) {
    return Rule(call.tensor().dim() == ndim ? "b->b" : "->").needs_elements();
  };
}

}  // namespace

void add_convolution_rules(RuleTable& rule) {
  rule("convolution _convolution", convolution);
  rule("convolution_backward", convolution_backward);
  rule("pixel_shuffle pixel_unshuffle", "*___->*___").needs_elements();
  rule("channel_shuffle", "b->b").needs_elements();
  rule("im2col", of_batches(4));
  rule("col2im", of_batches(3));
  rule("grid_sampler_2d grid_sampler_3d", "b,b->b").needs_elements();
  rule("grid_sampler_2d_backward grid_sampler_3d_backward", "b,b,b->b,b").needs_elements();
  const std::array<std::string, 3> by_spatial_dims{
      "reflection_pad1d replication_pad1d upsample_nearest1d upsample_linear1d "
      "_upsample_nearest_exact1d",
      "reflection_pad2d replication_pad2d upsample_nearest2d upsample_bilinear2d "
      "upsample_bicubic2d avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d "
      "max_pool2d_with_indices _upsample_nearest_exact2d _upsample_bilinear2d_aa "
      "_upsample_bicubic2d_aa",
      "reflection_pad3d replication_pad3d upsample_nearest3d upsample_trilinear3d avg_pool3d "
      "_adaptive_avg_pool3d adaptive_max_pool3d max_pool3d_with_indices _upsample_nearest_exact3d"};
  for (int64_t spatial = 1; spatial <= 3; ++spatial) {
    for (const auto& name : split(by_spatial_dims.at(spatial - 1))) {
      rule(name, over_space(spatial));
      rule(name + "_backward", over_space(spatial));
    }
  }
}

}  // namespace tessera::detail
