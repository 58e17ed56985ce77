#include <ATen/ATen.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <c10/util/ScopeExit.h>

#include <tessera/models/exported/interpreter.h>
#include <tessera/plans/autocast.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail::pt2 {
namespace {

namespace functorch = at::functorch;
using Values = std::vector<c10::IValue>;

/// Python's numbers convert where an op needs another kind, or a tensor.
c10::IValue converted(c10::IValue value, const c10::TypePtr& type) {
  if (!type || !value.isScalar()) {
    return value;
  }
  switch (type->kind()) {
    case c10::TypeKind::TensorType:
      return at::native::wrapped_scalar_tensor(value.toScalar());
    case c10::TypeKind::FloatType:
      return value.toScalar().toDouble();
    case c10::TypeKind::BoolType:
      return value.toScalar().toBool();
    case c10::TypeKind::IntType:
    case c10::TypeKind::SymIntType:
      return value.toScalar().toLong();
    default:
      return value;
  }
}

c10::IValue value_of(const StepArgument& argument, const Values& slots, at::Device device) {
  switch (argument.form) {
    case StepArgument::Form::InSlot:
      return converted(slots[argument.slot], argument.type);
    case StepArgument::Form::OwnDevice:
      return device;
    case StepArgument::Form::List: {
      c10::impl::GenericList list(argument.type);
      for (const auto& item : argument.items) {
        list.push_back(value_of(item, slots, device));
      }
      return list;
    }
    default:
      return converted(argument.constant, argument.type);
  }
}

/// The level is the innermost vmap's, whatever the file says.
Values run_map_part(Step::Kind kind, const Values& arguments) {
  if (kind == Step::Kind::EnterMap) {
    functorch::initAndPushDynamicLayer(functorch::TransformType::Vmap,
                                       c10::SymInt(arguments[0].toInt()),
                                       functorch::RandomnessType::Error);
    return {c10::IValue()};
  }
  if (kind == Step::Kind::LeaveMap) {
    functorch::popDynamicLayerAndDeleteMetadata();
    return {c10::IValue()};
  }
  const int64_t level = functorch::maybeCurrentDynamicLayer().value().layerId();
  const auto& tensor = arguments[0].toTensor();
  if (kind == Step::Kind::AddMapDim) {
    return {functorch::addBatchDim(tensor, c10::maybe_wrap_dim(arguments[1].toInt(), tensor.dim()),
                                   level)};
  }
  const int64_t place = c10::maybe_wrap_dim(arguments[3].toInt(), tensor.dim() + 1);
  const auto [inner, dim] = functorch::unwrapTensorAtLevel(tensor, level);
  if (dim) {
    return {inner.movedim(*dim, place)};
  }
  auto sizes = inner.sizes().vec();
  sizes.insert(sizes.begin() + place, arguments[2].toInt());
  return {inner.unsqueeze(place).expand(sizes)};
}

Values results_of(const Step& step, Values arguments, at::Device device) {
  if (step.kind == Step::Kind::Number) {
    return {step.function.run(arguments)};
  }
  if (step.kind != Step::Kind::Op) {
    return run_map_part(step.kind, arguments);
  }
  const at::AutoGradMode records(at::GradMode::is_enabled() && !step.is_without_gradient);
  std::optional<Autocast> autocast;
  if (step.autocast && *step.autocast != Autocast::current(device)) {
    autocast.emplace(device, *step.autocast);
  }
  step.op.value().callBoxed(&arguments);
  Values results;
  for (auto& result : arguments) {
    if (result.isList()) {
      std::ranges::copy(result.toListRef(), std::back_inserter(results));
    } else {
      results.push_back(std::move(result));
    }
  }
  return results;
}

void run_step(const Step& step, Values& slots, at::Device device, bool is_training) {
  Values arguments;
  arguments.reserve(step.arguments.size());
  for (const auto& argument : step.arguments) {
    arguments.push_back(value_of(argument, slots, device));
  }
  if (!is_training) {
    for (const auto& [place, value] : step.when_evaluating) {
      arguments[place] = value;
    }
    if (step.statistic && arguments[*step.statistic].isTensor()) {
      arguments[*step.statistic] = arguments[*step.statistic].toTensor().clone();
    }
  }
  auto results = results_of(step, std::move(arguments), device);
  // An op that returns nothing may be listed with a result of None.
  const bool has_results = std::ranges::any_of(step.results, &std::optional<Slot>::has_value);
  TESSERA_CHECK(!has_results || results.size() == step.results.size(),
                "{} gave {} results, where the exported graph has {}.",
                step.op ? step.op->schema().name() : "a function", results.size(),
                step.results.size());
  for (size_t index = 0; index < step.results.size(); ++index) {
    if (const auto& slot = step.results[index]) {
      slots[*slot] = std::move(results[index]);
    }
  }
  for (const Slot slot : step.last_uses) {
    slots[slot] = c10::IValue();
  }
}

Tensors tensors_in_slots(const std::vector<Slot>& wanted, const Values& slots) {
  Tensors tensors;
  for (const Slot slot : wanted) {
    tensors.push_back(slots[slot].isTensor() ? slots[slot].toTensor() : at::Tensor());
  }
  return tensors;
}

}  // namespace

struct Interpreter::Frame {
  Values slots;
  at::Device device;
  bool is_root_training;
};

Interpreter::Interpreter(const Path& path)
    : file(std::make_shared<MappedFile>(path)),
      program(read_program(file->bytes(), path.string())) {}

void Interpreter::run_steps(const ModuleCall& call, Frame& frame) const {
  const auto& module = modules[call.module];
  const bool is_training = module ? module->is_training() : frame.is_root_training;
  auto inner = call.calls.begin();
  for (size_t place = call.begin; place < call.end;) {
    if (inner != call.calls.end() && inner->begin == place) {
      run_call(*inner, frame);
      place = (inner++)->end;
    } else {
      if (!is_training) {
        check_can_evaluate(program, program.steps[place].evaluation_obstacle);
      }
      run_step(program.steps[place++], frame.slots, frame.device, is_training);
    }
  }
}

Tensors Interpreter::run_on(const ModuleCall& call, const Tensors& inputs, Frame& frame) const {
  for (size_t index = 0; index < call.inputs.size(); ++index) {
    frame.slots[call.inputs[index]] = inputs.at(index);
  }
  run_steps(call, frame);
  return tensors_in_slots(call.outputs, frame.slots);
}

void Interpreter::run_call(const ModuleCall& call, Frame& frame) const {
  const auto hooks = hooks_of(*modules[call.module]);
  if (!hooks) {
    run_steps(call, frame);
    return;
  }
  const auto inputs = tensors_in_slots(call.inputs, frame.slots);
  const auto retain = [&]() -> ForwardFunction {
    // A later pass is given its activations again, and needs only the weights and the numbers.
    auto kept = frame;
    for (Slot slot = tensors.size(); slot < kept.slots.size(); ++slot) {
      if (kept.slots[slot].isTensor()) {
        kept.slots[slot] = c10::IValue();
      }
    }
    return [self = shared_from_this(), &call, kept = std::move(kept)](const Tensors& given) {
      auto again = kept;
      return self->run_on(call, given, again);
    };
  };
  const auto outputs = run_hooked(
      *hooks, {[&](const Tensors& given) { return run_on(call, given, frame); }, retain}, inputs);
  // What a hook has put in an argument's place is for this call alone.
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Slot slot = call.inputs[index];
    frame.slots[slot] =
        program.slots[slot].last_read_at >= call.end ? c10::IValue(inputs[index]) : c10::IValue();
  }
  for (size_t index = 0; index < call.outputs.size(); ++index) {
    frame.slots[call.outputs[index]] = outputs.at(index);
  }
}

Tensors Interpreter::run(const Tensors& inputs, bool is_training) const {
  check_inputs(program, inputs);
  const auto parameter =
      std::ranges::find(program.tensors, ProgramTensor::Kind::Parameter, &ProgramTensor::kind);
  const auto device = parameter != program.tensors.end()
                          ? tensors[parameter - program.tensors.begin()].device()
                      : inputs.empty() ? at::Device(at::kCPU)
                                       : inputs[0].device();
  Frame frame{Values(program.slots.size()), device, is_training};
  for (Slot slot = 0; slot < tensors.size(); ++slot) {
    // No module has the constants, so nothing else moves them.
    const bool is_constant = program.tensors[slot].kind == ProgramTensor::Kind::Constant;
    frame.slots[slot] = is_constant ? tensors[slot].to(device) : tensors[slot];
  }
  for (size_t index = 0; index < inputs.size(); ++index) {
    frame.slots[program.inputs[index].slot] = inputs[index];
  }
  // The graph reads a copy of what is updated at the end, since backward may need the old values.
  Tensors updated;
  for (const auto& [target, value] : program.updates) {
    frame.slots[target] = updated.emplace_back(frame.slots[target].toTensor()).clone();
  }
  // An error inside a vmap must not leave this thread in it.
  const auto leave_maps = c10::make_scope_exit([depth = functorch::getDynamicLayerStack().size()] {
    while (functorch::getDynamicLayerStack().size() > depth) {
      functorch::popDynamicLayerAndDeleteMetadata();
    }
  });
  run_steps(program.root, frame);
  for (size_t index = 0; index < updated.size(); ++index) {
    const auto& [target, value] = program.updates[index];
    if (is_training || target >= tensors.size()) {
      const at::NoGradGuard no_grad;
      updated[index].copy_(frame.slots[value].toTensor());
    } else {
      check_can_evaluate(program, program.evaluation_obstacle);
    }
  }
  Tensors outputs;
  for (const auto& output : program.outputs) {
    outputs.push_back(frame.slots[output.slot].toTensor());
  }
  return outputs;
}

}  // namespace tessera::detail::pt2
