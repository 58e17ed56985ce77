#include <numeric>

#include <fnmatch.h>

#include <tessera/dtensor/tensor/state.h>
#include <tessera/plans/boundary.h>
#include <tessera/plans/hooks/moved_arguments.h>
#include <tessera/plans/lora.h>
#include <tessera/plans/styles.h>
#include <tessera/plans/styles/layer_form.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/rounded_lookups.h>

namespace tessera {

using namespace detail;

namespace {

LayerForm layer_in(const ModulePlan& plan) {
  if (auto form = form_of_layer(plan.module)) {
    return *form;
  }
  const auto weight = own_tensor(plan.module, "weight");
  if (!weight.defined() || weight.dim() != 2) {
    plan.reject(
        "it is not a Linear, an Embedding, a convolution or a MultiheadAttention, and has no 2-D "
        "parameter \"weight\". ShardParameter shards any parameter by its name");
  }
  return {.weight = weight, .bias = own_tensor(plan.module, "bias")};
}

/// The dim of the features in a layer's input and output, counted from the end.
Shard by_features(const LayerForm& layer) {
  return Shard(1 - layer.weight.dim());
}

void place_if_present(ModulePlan& plan, const char* name, const Shard& placement) {
  if (const auto tensor = own_tensor(plan.module, name); tensor.defined()) {
    plan.parameters.emplace_back(tensor, placement);
  }
}

/// For the kinds of module to which a style adds no hooks.
void refuse_hook_options(const ModulePlan& plan, const LayerOptions& options, bool takes_output) {
  if (options.input || options.local_input || options.local_output ||
      (options.output && !takes_output)) {
    plan.reject(
        "it cannot move this module's inputs or outputs. Add PrepareModuleInput or "
        "PrepareModuleOutput for that");
  }
}

ShardOptions heads_of(const ModulePlan& plan, const LayerOptions& options) {
  return options.cut != ShardOptions{} ? options.cut : whole_heads(plan.module);
}

void shard_attention_inputs(ModulePlan& plan, const ShardOptions& heads) {
  auto fused = heads;
  fused.blocks = 3;
  place_if_present(plan, "in_proj_weight", Shard(0, fused));
  for (const char* name : {"q_proj_weight", "k_proj_weight", "v_proj_weight"}) {
    place_if_present(plan, name, Shard(0, heads));
  }
  for (const auto& [weight, placement] : plan.parameters) {
    plan.weight_boundaries.emplace_back(weight, WeightBoundary{plan.mesh});
  }
  place_if_present(plan, "in_proj_bias", Shard(0, fused));
  place_if_present(plan, "bias_k", Shard(2, heads));
  place_if_present(plan, "bias_v", Shard(2, heads));
}

/// Each group has inputs of its own, so a sharded input stays so and there is no boundary.
void shard_groups(ModulePlan& plan, const LayerForm& layer, ShardOptions cut) {
  const int64_t rows = layer.weight.size(0);
  cut.unit = std::lcm(cut.unit, rows / layer.groups);
  plan.parameters.emplace_back(layer.weight, Shard(0, cut));
  if (layer.bias.defined()) {
    cut.unit = cut.unit * layer.bias.numel() / rows;
    plan.parameters.emplace_back(layer.bias, Shard(0, cut));
  }
}

std::string list_text(const OptionalPlacements& placements) {
  std::vector<std::string> names;
  for (const auto& placement : placements) {
    names.push_back(placement ? to_string(*placement) : "nullopt");
  }
  return fmt::format("[{}]", fmt::join(names, ", "));
}

at::Tensor enter(const at::Tensor& tensor, const DeviceMesh& mesh, bool is_part,
                 Placement placement) {
  if (!is_part || is_distributed_tensor(tensor)) {
    return tensor;
  }
  return DistributedTensor::from_local(tensor, mesh, {placement}, {.check = false});
}

at::Tensor leave(const at::Tensor& tensor, const DeviceMesh& mesh, bool as_part) {
  if (!as_part || !is_distributed_tensor(tensor)) {
    return tensor;
  }
  const auto& spec = *state_of(tensor)->spec;
  TESSERA_CHECK(spec.layout.replicated_on(mask_of(mesh)).is_replicated(),
                "use_local_output: the tensor is {}, and as a plain one it would pass for "
                "replicated on the axes outside {}. Keep it distributed.",
                spec.to_string(), mesh.to_string());
  return DistributedTensor(tensor).to_local();
}

/// A hook on the first argument or result.
template <typename Change>
ForwardHook on_first(const Change& change) {
  return [change](Tensors& values) {
    if (!values.empty() && values[0].defined()) {
      values[0] = change(values[0]);
    }
  };
}

ForwardHook replicating_input(const ModulePlan& plan, const LayerOptions& options) {
  return on_first([mesh = plan.mesh, layer = &plan.module, options](const at::Tensor& input) {
    return pin_shared(enter(input, mesh, options.local_input, options.input.value_or(Replicate())),
                      mesh, layer);
  });
}

ForwardHook placing_output(const DeviceMesh& mesh, const LayerOptions& options,
                           Placement fallback) {
  return [mesh, options, placement = options.output.value_or(fallback)](Tensors& outputs) {
    const auto placed = pin_layout(outputs.at(0), mesh, placement);
    // A residual may use the result too. Column layers need a boundary of their own then, or each
    // one's gradient would be reduced as it is added to the residual's.
    set_pinned_axes(placed, 0);
    outputs[0] = leave(placed, mesh, options.local_output);
  };
}

/// Only one rank has each row, so rounding the parts gives the same as rounding their sum.
ForwardHook sending_rounded_rows(ForwardHook placing) {
  return [placing = std::move(placing)](Tensors& outputs) {
    const auto dtype = outputs.at(0).scalar_type();
    outputs[0] = outputs[0].to(rounded_lookup_dtype.value_or(dtype));
    placing(outputs);
    outputs[0] = outputs[0].to(dtype);
  };
}

ForwardHook preparing(ModulePlan& plan, const OptionalPlacements& given,
                      const OptionalPlacements& desired, const LayerOptions& options,
                      bool recomputes) {
  if (given.size() != desired.size()) {
    plan.reject("its two lists of layouts must be equally long");
  }
  return [=, mesh = plan.mesh](Tensors& values) {
    for (size_t index = 0; index < std::min(values.size(), desired.size()); ++index) {
      const auto& placement = desired[index];
      if (auto& value = values[index]; value.defined() && placement) {
        value = enter(value, mesh, options.local_input, given[index].value_or(Replicate()));
        const bool keeps_shard =
            recomputes && !options.local_output && *placement == Placement(Replicate());
        value = leave(keeps_shard ? pin_as_shard(value, mesh) : pin_layout(value, mesh, placement),
                      mesh, options.local_output);
      }
    }
  };
}

/// Picks the column or row style that shards a given dim of a Linear's or an Embedding's weight.
class WeightDimParallel final : public ParallelStyle {
 public:
  WeightDimParallel(int64_t dim, ShardOptions options) : dim_(dim), options_(options) {}

  std::string describe() const override {
    return LayerOptions{.cut = options_}.describe(dim_ == 0 ? "column_parallel" : "row_parallel");
  }

  void apply(ModulePlan& plan) const override {
    if (layer_in(plan).output_dim == dim_) {
      ColwiseParallel().shard_options(options_).apply(plan);
    } else {
      RowwiseParallel().shard_options(options_).apply(plan);
    }
  }

 private:
  int64_t dim_;
  ShardOptions options_;
};

void apply_to_all(torch::nn::Module& root, const std::vector<std::string>& names,
                  const DeviceMesh& mesh, const WeightDimParallel& style) {
  ParallelPlan plan;
  for (const auto& name : names) {
    plan.emplace_back(name, style);
  }
  parallelize_module(root, mesh, plan);
}

}  // namespace

std::string LayerOptions::describe(std::string_view style) const {
  std::vector<std::string> parts;
  const auto add = [&](bool present, const std::string& text) {
    if (present) {
      parts.push_back(text);
    }
  };
  add(input.has_value(), "input=" + to_string(input.value_or(Replicate())));
  add(output.has_value(), "output=" + to_string(output.value_or(Replicate())));
  add(local_input, "local input");
  add(local_output, "local output");
  add(cut != ShardOptions{}, "cut=" + to_string(Shard(0, cut)));
  return fmt::format("{}({})", style, fmt::join(parts, ", "));
}

std::string ColwiseParallel::describe() const {
  return options_.describe("ColwiseParallel");
}

void ColwiseParallel::apply(ModulePlan& plan) const {
  if (is_multihead_attention(plan.module)) {
    refuse_hook_options(plan, options_, /*takes_output=*/false);
    shard_attention_inputs(plan, heads_of(plan, options_));
    return;
  }
  if (is_batch_norm(plan.module)) {
    refuse_hook_options(plan, options_, /*takes_output=*/false);
    for (const char* name : {"weight", "bias", "running_mean", "running_var"}) {
      place_if_present(plan, name, Shard(0, options_.cut));
    }
    return;
  }
  const auto layer = layer_in(plan);
  if (layer.groups > 1) {
    refuse_hook_options(plan, options_, /*takes_output=*/false);
    shard_groups(plan, layer, options_.cut);
    return;
  }
  plan.parameters.emplace_back(layer.weight, Shard(layer.output_dim, options_.cut));
  if (layer.bias.defined()) {
    plan.parameters.emplace_back(layer.bias, Shard(0, options_.cut));
  }
  for (const auto& adapter : adapters_of(plan.module)) {
    plan.parameters.emplace_back(adapter.b, Shard(0, options_.cut));
  }
  plan.input_hooks.push_back(replicating_input(plan, options_));
  plan.output_hooks.push_back(placing_output(plan.mesh, options_, by_features(layer)));
  plan.weight_boundaries.emplace_back(
      layer.weight, WeightBoundary{.mesh = plan.mesh, .sharded = options_.output});
  plan.hooks_set_boundaries = true;
}

std::string RowwiseParallel::describe() const {
  return options_.describe("RowwiseParallel");
}

void RowwiseParallel::apply(ModulePlan& plan) const {
  const WeightBoundary boundary{.mesh = plan.mesh, .summed = options_.output};
  if (is_multihead_attention(plan.module)) {
    refuse_hook_options(plan, options_, /*takes_output=*/true);
    const auto weight = own_tensor(*plan.module.named_children()["out_proj"], "weight");
    plan.parameters.emplace_back(weight, Shard(1, heads_of(plan, options_)));
    plan.weight_boundaries.emplace_back(weight, boundary);
    return;
  }
  const auto layer = layer_in(plan);
  if (layer.groups > 1) {
    plan.reject("a grouped convolution is sharded by whole groups, which ColwiseParallel does");
  }
  plan.parameters.emplace_back(layer.weight, Shard(1 - layer.output_dim, options_.cut));
  plan.weight_boundaries.emplace_back(layer.weight, boundary);
  plan.hooks_set_boundaries = true;
  for (const auto& adapter : adapters_of(plan.module)) {
    plan.parameters.emplace_back(adapter.a, Shard(1, options_.cut));
  }
  // The matrix product shards its input to fit the weight, so only the gradient needs a boundary.
  const auto pinning =
      on_first([mesh = plan.mesh, is_part = options_.local_input,
                given = options_.input.value_or(by_features(layer))](const at::Tensor& input) {
        forget_shared_boundary();
        return pin_layout(enter(input, mesh, is_part, given), mesh);
      });
  plan.input_hooks.push_back(layer.is_table ? replicating_input(plan, options_) : pinning);
  const auto placing = placing_output(plan.mesh, options_, Replicate());
  plan.output_hooks.push_back(layer.is_table ? sending_rounded_rows(placing) : placing);
}

std::string ShardParameter::describe() const {
  return fmt::format("ShardParameter({}, {}{})", name_, to_string(placement_),
                     output_ ? ", output=" + to_string(*output_) : "");
}

void ShardParameter::apply(ModulePlan& plan) const {
  std::vector<std::string> names;
  for (const auto& tensors : {plan.module.named_parameters(/*recurse=*/false),
                              plan.module.named_buffers(/*recurse=*/false)}) {
    for (const auto& tensor : tensors) {
      if (!tensor->defined()) {
        continue;
      }
      names.push_back(tensor.key());
      if (fnmatch(name_.c_str(), tensor.key().c_str(), 0) == 0) {
        plan.parameters.emplace_back(*tensor, placement_);
        plan.weight_boundaries.emplace_back(*tensor, WeightBoundary{plan.mesh, output_, output_});
      }
    }
  }
  if (plan.parameters.empty()) {
    plan.reject(fmt::format("\"{}\" is none of its own parameters and buffers, which are {}", name_,
                            names));
  }
}

std::string SequenceParallel::describe() const {
  return options_.describe("SequenceParallel");
}

void SequenceParallel::apply(ModulePlan& plan) const {
  for (const auto& parameter : plan.module.parameters()) {
    if (parameter.defined()) {
      plan.parameters.emplace_back(parameter, Replicate());
    }
  }
  const OptionalPlacements sequence{options_.input};
  plan.input_hooks.push_back(
      preparing(plan, sequence, sequence, {.local_input = options_.local_input}, false));
  if (options_.local_output) {
    plan.output_hooks.push_back(preparing(plan, sequence, sequence, {.local_output = true}, false));
  }
}

PrepareModuleInput::PrepareModuleInput(OptionalPlacements input_layouts,
                                       OptionalPlacements desired_input_layouts)
    : given_(std::move(input_layouts)), desired_(std::move(desired_input_layouts)) {}

std::string PrepareModuleInput::describe() const {
  return options_.describe(fmt::format("PrepareModuleInput{} to {}{}", list_text(given_),
                                       list_text(desired_), recomputes_ ? ", recomputed" : ""));
}

void PrepareModuleInput::apply(ModulePlan& plan) const {
  plan.input_hooks.push_back(preparing(plan, given_, desired_, options_, recomputes_));
}

PrepareModuleOutput::PrepareModuleOutput(OptionalPlacements output_layouts,
                                         OptionalPlacements desired_output_layouts)
    : given_(std::move(output_layouts)), desired_(std::move(desired_output_layouts)) {}

std::string PrepareModuleOutput::describe() const {
  return options_.describe(
      fmt::format("PrepareModuleOutput{} to {}", list_text(given_), list_text(desired_)));
}

void PrepareModuleOutput::apply(ModulePlan& plan) const {
  plan.output_hooks.push_back(preparing(plan, given_, desired_, options_, false));
}

void column_parallel(torch::nn::Module& root, const std::vector<std::string>& names,
                     const DeviceMesh& mesh, ShardOptions options) {
  apply_to_all(root, names, mesh, {0, options});
}

void row_parallel(torch::nn::Module& root, const std::vector<std::string>& names,
                  const DeviceMesh& mesh, ShardOptions options) {
  apply_to_all(root, names, mesh, {1, options});
}

}  // namespace tessera
