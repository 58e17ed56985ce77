#pragma once

#include <map>

#include <tessera/models/exported/archive.h>
#include <tessera/models/exported/operators.h>

// An exported model as data: a flat list of steps that read and write numbered slots.
namespace tessera::detail::pt2 {

using Slot = size_t;

struct StepArgument {
  enum class Form : uint8_t { Constant, InSlot, List, OwnDevice };

  Form form = Form::Constant;
  c10::IValue constant;
  Slot slot = 0;
  std::vector<StepArgument> items;
  /// What the op takes: the type of the argument, or of a list's items. Null for any number.
  c10::TypePtr type;
};

struct Step {
  /// The last four are the parts of a `torch.vmap`, with which `transformers` makes some masks.
  enum class Kind : uint8_t { Op, Number, EnterMap, AddMapDim, RemoveMapDim, LeaveMap };

  Kind kind = Kind::Op;
  std::optional<c10::OperatorHandle> op;
  NumberFunction function;
  std::vector<StepArgument> arguments;
  /// One for each result, and for each tensor of one that is a list. Nothing drops that one.
  std::vector<std::optional<Slot>> results;
  /// The tensors that no later step reads.
  std::vector<Slot> last_uses;
  /// The arguments that have other values in eval mode, by their places.
  std::vector<std::pair<size_t, c10::IValue>> when_evaluating;
  /// The place of a batch norm's statistic that the step writes. In eval mode it gets a copy.
  std::optional<size_t> statistic;
  /// What the step does that eval mode cannot turn off, such as "writes to mean". Or empty.
  std::string evaluation_obstacle;
  bool is_without_gradient = false;
  /// Set if it ignores the caller's Autocast for this one.
  std::optional<at::ScalarType> autocast;
};

/// One call of a module: the steps from `begin` to before `end`.
struct ModuleCall {
  size_t module = 0;
  size_t begin = 0;
  size_t end = 0;
  std::vector<ModuleCall> calls;
  /// The tensors that cross its border, other than parameters, buffers and constants. Activations
  /// come before masks and positions, and the last result comes first.
  std::vector<Slot> inputs;
  std::vector<Slot> outputs;
};

struct ModuleName {
  std::string path;
  /// The class in Python, if the module is called.
  std::string type = "Module";
};

struct ProgramTensor {
  enum class Kind : uint8_t { Parameter, Buffer, UnsavedBuffer, Constant };

  Kind kind = Kind::Constant;
  /// Several if it is tied.
  std::vector<std::string> names;
  ArchivedTensor stored;
  bool requires_grad = false;
};

/// A size of an input or an output.
struct Extent {
  /// Empty if the size is fixed.
  std::string formula;
  /// The size in the example that was exported.
  int64_t example = 0;
};

struct Port {
  std::string name;
  Slot slot = 0;
  at::ScalarType dtype = at::kFloat;
  std::vector<Extent> sizes;
};

struct SlotInfo {
  bool is_tensor = false;
  /// Whether it comes from a parameter or a floating input.
  bool is_activation = false;
  /// Places among the steps. The results of the model are read at the end of those.
  std::optional<size_t> written_at;
  std::optional<size_t> last_read_at;
};

struct Program {
  /// `tensors[i]` is in slot i.
  std::vector<ProgramTensor> tensors;
  std::vector<SlotInfo> slots;
  std::vector<Step> steps;
  /// The root comes first, and a module after its parent.
  std::vector<ModuleName> modules;
  ModuleCall root;

  std::vector<Port> inputs;
  std::vector<Port> outputs;
  /// The slot of a buffer or an input, and that of the value which it takes at the end.
  std::vector<std::pair<Slot, Slot>> updates;
  /// The least and the most that each symbol of the inputs' sizes may be.
  std::map<std::string, std::pair<int64_t, int64_t>> ranges;
  /// Further conditions on the inputs' sizes.
  std::vector<std::string> guards;
  /// That of some step or update, if any has one.
  std::string evaluation_obstacle;
};

/// Checks all of the bytes of a .pt2 file that the model will use, but its weights' values. The
/// program refers to `file`. Errors start with `source`.
Program read_program(std::string_view file, std::string_view source);

/// Notes how each step differs in eval mode.
void prepare_evaluation(Program& program);
/// Throws unless `obstacle` is empty.
void check_can_evaluate(const Program& program, const std::string& obstacle);

/// Throws unless the model takes these.
void check_inputs(const Program& program, const std::vector<at::Tensor>& inputs);

/// Calls `visit(slot)` for each slot that the arguments read.
template <typename Visit>
void for_each_slot(const std::vector<StepArgument>& arguments, const Visit& visit) {
  for (const auto& argument : arguments) {
    if (argument.form == StepArgument::Form::InSlot) {
      visit(argument.slot);
    }
    for_each_slot(argument.items, visit);
  }
}

}  // namespace tessera::detail::pt2
