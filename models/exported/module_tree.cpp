#include <torch/nn/modules/linear.h>

#include <tessera/dtensor/extension.h>
#include <tessera/models/exported/module_tree.h>
#include <tessera/plans/extension.h>
#include <tessera/runtime/support/generators.h>

namespace tessera::detail::pt2 {
namespace {

/// A module of the Python model. It has no `forward`, since the interpreter runs its steps.
class PythonModule final : public torch::nn::Module, public MayBeLayer {
 public:
  PythonModule(std::string type, std::optional<LayerForm> form)
      : Module(std::move(type)), form_(std::move(form)) {}

  std::optional<LayerForm> layer_form() const override { return form_; }

 private:
  std::optional<LayerForm> form_;
};

/// One that is a single `linear` is LibTorch's Linear, so that `add_lora` can adapt it.
class PythonLinear final : public torch::nn::LinearImpl {
 public:
  explicit PythonLinear(const LayerForm& form)
      : LinearImpl(torch::nn::LinearOptions(1, 1).bias(false)) {
    parameters_.clear();
    options.in_features(form.weight.size(1)).out_features(form.weight.size(0));
    options.bias(form.bias.defined());
    weight = form.weight;
    bias = form.bias;
  }
};

class TreeBuilder {
 public:
  explicit TreeBuilder(Interpreter& interpreter)
      : interpreter_(interpreter), program_(interpreter.program) {}

  void build(torch::nn::Module& root) {
    for (const auto& tensor : program_.tensors) {
      for (const auto& name : tensor.names) {
        slots_[name] = interpreter_.tensors.size();
      }
      interpreter_.tensors.push_back(make_tensor(tensor));
    }
    note_leaf_calls(program_.root);
    std::map<std::string, torch::nn::Module*> by_path{{"", &root}};
    const auto parent_and_key = [&](const std::string& name) {
      const size_t dot = name.rfind('.');
      return std::pair(by_path.at(dot == std::string::npos ? "" : name.substr(0, dot)),
                       name.substr(dot + 1));
    };
    interpreter_.modules.resize(program_.modules.size());
    for (size_t index = 1; index < program_.modules.size(); ++index) {
      const auto& path = program_.modules[index].path;
      const auto [parent, key] = parent_and_key(path);
      interpreter_.modules[index] = parent->register_module(key, make_module(index));
      by_path[path] = interpreter_.modules[index].get();
    }
    for (Slot slot = 0; slot < program_.tensors.size(); ++slot) {
      const auto& tensor = program_.tensors[slot];
      if (tensor.kind == ProgramTensor::Kind::Constant) {
        continue;
      }
      if (const auto [owner, key] = parent_and_key(tensor.names[0]);
          tensor.kind == ProgramTensor::Kind::Parameter) {
        owner->register_parameter(key, interpreter_.tensors[slot], tensor.requires_grad);
      } else {
        owner->register_buffer(key, interpreter_.tensors[slot]);
      }
    }
  }

 private:
  at::Tensor make_tensor(const ProgramTensor& tensor) const {
    const auto read = [file = interpreter_.file, stored = tensor.stored](const Region& region) {
      auto values = stored.read(region);
      file->drop_pages(stored.bytes);
      return values;
    };
    // A dry run needs the values of masks and indices, and no plan makes those smaller.
    return tensor.kind == ProgramTensor::Kind::Parameter
               ? filled_from(tensor.stored.sizes, tensor.stored.dtype, read)
               : read(whole_region(tensor.stored.sizes));
  }

  void note_leaf_calls(const ModuleCall& call) {
    if (call.calls.empty()) {
      leaf_calls_.try_emplace(call.module, &call);
    }
    for (const auto& inner : call.calls) {
      note_leaf_calls(inner);
    }
  }

  /// The argument, if it is the module's parameter of this name.
  at::Tensor own_argument(const Step& step, const char* argument, const std::string& name) const {
    const auto place = step.op.value().schema().argumentIndexWithName(argument);
    const auto slot = slots_.find(name);
    const bool is_own = place && slot != slots_.end() &&
                        step.arguments[*place].form == StepArgument::Form::InSlot &&
                        step.arguments[*place].slot == slot->second &&
                        program_.tensors[slot->second].kind == ProgramTensor::Kind::Parameter;
    return is_own ? interpreter_.tensors[slot->second] : at::Tensor();
  }

  std::optional<LayerForm> form_of_step(const Step& step, const std::string& path) const {
    const auto& schema = step.op.value().schema();
    const auto& name = schema.name();
    // The "Conv1D" of `transformers` is a Linear whose weight is [inputs, outputs].
    const bool adds = name == "aten::addmm";
    LayerForm form{.weight = own_argument(step, adds ? "mat2" : "weight", path + ".weight"),
                   .bias = own_argument(step, adds ? "self" : "bias", path + ".bias"),
                   .is_table = name == "aten::embedding" || name == "aten::embedding_bag"};
    const bool convolves =
        name.starts_with("aten::conv") && (name.ends_with('d') || name == "aten::convolution");
    if (!form.weight.defined() ||
        !(convolves
              ? form.weight.dim() > 2
              : form.weight.dim() == 2 && (adds || form.is_table || name == "aten::linear"))) {
      return std::nullopt;
    }
    const auto flag = schema.argumentIndexWithName("transposed");
    const bool is_transposed = name.starts_with("aten::conv_transpose") ||
                               (flag && step.arguments[*flag].constant.isSameIdentity(true));
    form.output_dim = adds || form.is_table || is_transposed ? 1 : 0;
    if (const auto place = schema.argumentIndexWithName("groups")) {
      const auto& groups = step.arguments[*place].constant;
      form.groups = groups.isInt() ? groups.toInt() : 0;
    }
    const bool has_groups =
        form.groups > 0 && form.weight.numel() > 0 && form.weight.size(0) % form.groups == 0;
    return has_groups ? std::optional(form) : std::nullopt;
  }

  /// A Linear may also be written as a product with its transposed weight, as it is once an export
  /// has been decomposed.
  std::optional<LayerForm> form_of_product(const std::vector<const Step*>& steps,
                                           const std::string& path) const {
    LayerForm form;
    int products = 0;
    for (const auto* step : steps) {
      const auto& name = step->op.value().schema().name();
      if (name == "aten::permute" || name == "aten::t" || name == "aten::numpy_T") {
        form.weight = own_argument(*step, "self", path + ".weight");
      } else if (name == "aten::addmm") {
        form.bias = own_argument(*step, "self", path + ".bias");
      } else if (name == "aten::add") {
        form.bias = own_argument(*step, "other", path + ".bias");
      }
      products += name == "aten::addmm" || name == "aten::mm" || name == "aten::matmul" ? 1 : 0;
    }
    return products == 1 && form.weight.defined() && form.weight.dim() == 2 ? std::optional(form)
                                                                            : std::nullopt;
  }

  /// The ops of a module that make tensors. None if it calls other modules.
  std::vector<const Step*> tensor_steps(size_t module) const {
    std::vector<const Step*> steps;
    if (const auto call = leaf_calls_.find(module); call != leaf_calls_.end()) {
      for (size_t place = call->second->begin; place < call->second->end; ++place) {
        const auto& step = program_.steps[place];
        const auto result = step.results.empty() ? std::nullopt : step.results[0];
        if (step.op && result && program_.slots[*result].is_tensor) {
          steps.push_back(&step);
        }
      }
    }
    return steps;
  }

  std::shared_ptr<torch::nn::Module> make_module(size_t index) const {
    const auto& [path, type] = program_.modules[index];
    const auto steps = tensor_steps(index);
    for (const auto* step : steps) {
      if (const auto form = form_of_step(*step, path)) {
        if (steps.size() == 1 && step->op.value().schema().name() == "aten::linear") {
          return std::make_shared<PythonLinear>(*form);
        }
        return std::make_shared<PythonModule>(type, form);
      }
    }
    return std::make_shared<PythonModule>(type, form_of_product(steps, path));
  }

  Interpreter& interpreter_;
  const Program& program_;
  std::map<std::string, Slot> slots_;
  /// By module, its first call that calls no other.
  std::map<size_t, const ModuleCall*> leaf_calls_;
};

}  // namespace

void build_module_tree(Interpreter& interpreter, torch::nn::Module& root) {
  // A Linear's constructor draws values, which loading a model should not.
  const auto undisturbed = GeneratorStates::keep(at::kCPU);
  TreeBuilder(interpreter).build(root);
}

}  // namespace tessera::detail::pt2
