#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <tessera/dtensor/tensor/state.h>
#include <tessera/plans/boundary.h>
#include <tessera/plans/lora.h>
#include <tessera/plans/styles.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/rounded_lookups.h>

namespace tessera {

using namespace detail;

namespace {

struct Layer {
  explicit Layer(const ModulePlan& plan)
      : is_embedding(plan.module.as<torch::nn::Embedding>() != nullptr ||
                     plan.module.as<torch::nn::EmbeddingBag>() != nullptr) {
    const auto own = plan.module.named_parameters(/*recurse=*/false);
    const auto find = [&](const char* name) {
      return own.contains(name) ? own[name] : at::Tensor();
    };
    // A tied layer's weight is a parameter of another module.
    const auto* linear = plan.module.as<torch::nn::Linear>();
    weight = linear != nullptr ? linear->weight : find("weight");
    bias = find("bias");
    if (!weight.defined() || weight.dim() != 2) {
      plan.reject("it is not a Linear or an Embedding, and has no 2-D parameter \"weight\"");
    }
  }

  bool is_embedding;
  at::Tensor weight;
  at::Tensor bias;
};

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
    outputs.at(0) = leave(pin_layout(outputs.at(0), mesh, placement), mesh, options.local_output);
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
    if (Layer(plan).is_embedding == (dim_ == 1)) {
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
  const Layer layer(plan);
  plan.parameters.emplace_back(layer.weight, Shard(layer.is_embedding ? 1 : 0, options_.cut));
  if (layer.bias.defined()) {
    plan.parameters.emplace_back(layer.bias, Shard(0, options_.cut));
  }
  for (const auto& adapter : adapters_of(plan.module)) {
    plan.parameters.emplace_back(adapter.b, Shard(0, options_.cut));
  }
  plan.input_hooks.push_back(replicating_input(plan, options_));
  plan.output_hooks.push_back(placing_output(plan.mesh, options_, Shard(-1)));
}

std::string RowwiseParallel::describe() const {
  return options_.describe("RowwiseParallel");
}

void RowwiseParallel::apply(ModulePlan& plan) const {
  const Layer layer(plan);
  plan.parameters.emplace_back(layer.weight, Shard(layer.is_embedding ? 0 : 1, options_.cut));
  for (const auto& adapter : adapters_of(plan.module)) {
    plan.parameters.emplace_back(adapter.a, Shard(1, options_.cut));
  }
  // The matrix product shards its input to fit the weight, so only the gradient needs a boundary.
  const auto pinning = on_first([mesh = plan.mesh, options = options_](const at::Tensor& input) {
    forget_shared_boundary();
    return pin_layout(enter(input, mesh, options.local_input, options.input.value_or(Shard(-1))),
                      mesh);
  });
  plan.input_hooks.push_back(layer.is_embedding ? replicating_input(plan, options_) : pinning);
  const auto placing = placing_output(plan.mesh, options_, Replicate());
  plan.output_hooks.push_back(layer.is_embedding ? sending_rounded_rows(placing) : placing);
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
