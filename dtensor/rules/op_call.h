#pragma once

#include <span>

#include <ATen/core/dispatch/Dispatcher.h>

#include <tessera/dtensor/layout/layout.h>

namespace tessera {

using Tensors = std::vector<at::Tensor>;

/// One defined tensor among an op's arguments.
struct Operand {
  size_t argument;
  /// Its place in a list argument, or -1.
  int64_t element;
};

/// An op with its arguments, which are found by their names in its schema.
/// A rule sees global shapes here. A rule's local kernel sees the shards.
class OpCall {
 public:
  /// `layouts` and `regions` have an entry for each operand, or are empty. Under a rule that is
  /// `sized_by` an argument, `regions` ends with one more, for the first result.
  OpCall(const c10::OperatorHandle& op, torch::jit::Stack& stack,
         std::span<const detail::Layout> layouts = {}, std::span<const detail::Region> regions = {})
      : op_(op), stack_(stack), layouts_(layouts), regions_(regions) {}

  const c10::FunctionSchema& schema() const { return op_.schema(); }
  /// Whether the op has this argument, and it is neither None nor an undefined tensor.
  bool has(std::string_view name) const;
  const c10::IValue& operator[](std::string_view name) const;
  /// Undefined where `has` is false.
  at::Tensor tensor(std::string_view name = "self") const;
  /// False where `has` is false.
  bool flag(std::string_view name) const;
  /// An integer or a list of them. Empty where `has` is false.
  std::vector<int64_t> integers(std::string_view name) const;
  /// The same, counted from the front of a tensor with `ndim` dims.
  std::vector<int64_t> dims(std::string_view name, int64_t ndim) const;
  /// The argument "dim", counted from the front.
  int64_t dim(int64_t ndim) const { return dims("dim", ndim).at(0); }

  std::vector<Operand> operands() const;
  at::Tensor tensor(const Operand& operand) const;
  /// Whether any of these dims of a tensor argument is sharded.
  bool is_cut(std::string_view name, const std::vector<int64_t>& dims) const;
  /// Whether every cut of that dim falls on a multiple of `unit`.
  bool keeps_together(std::string_view name, int64_t dim, int64_t unit) const;

  /// In a local kernel: the global sizes of an argument, and the indices that this rank holds.
  const detail::Sizes& global_sizes(std::string_view name) const;
  const detail::Region& held(std::string_view name) const;
  const detail::Region& held_result() const { return regions_.back(); }

  void set(std::string_view name, c10::IValue value);
  /// Runs the op on the present arguments, and uses them up. Returns its tensor results.
  Tensors run();
  /// Replaces the arguments with the op's results.
  void finish(const Tensors& results);

 private:
  std::optional<size_t> position(std::string_view name) const;
  size_t operand_index(std::string_view name) const;

  const c10::OperatorHandle& op_;
  torch::jit::Stack& stack_;
  std::span<const detail::Layout> layouts_;
  std::span<const detail::Region> regions_;
};

namespace detail {

/// Calls `visit(operand, tensor)` for each defined tensor among the values, those in lists too.
template <typename Visit>
void for_each_operand(const torch::jit::Stack& stack, Visit visit) {
  for (size_t argument = 0; argument < stack.size(); ++argument) {
    const auto& value = stack[argument];
    if (value.isTensor()) {
      if (value.toTensor().defined()) {
        visit(Operand{argument, -1}, value.toTensor());
      }
    } else if (value.isList()) {
      int64_t element = 0;
      for (const auto& item : value.toListRef()) {
        if (item.isTensor() && item.toTensor().defined()) {
          visit(Operand{argument, element}, item.toTensor());
        }
        ++element;
      }
    }
  }
}

/// Replaces each operand, in the same order, with `change(index, tensor)`.
/// Lists are copied, since the caller may share them.
template <typename Change>
void transform_operands(torch::jit::Stack& stack, Change change) {
  size_t index = 0;
  const auto is_operand = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined();
  };
  for (auto& value : stack) {
    if (is_operand(value)) {
      value = change(index++, value.toTensor());
    } else if (value.isList() && std::ranges::any_of(value.toListRef(), is_operand)) {
      auto list = value.toList().copy();
      for (size_t element = 0; element < list.size(); ++element) {
        if (const auto& item = list.get(element); is_operand(item)) {
          list.set(element, change(index++, item.toTensor()));
        }
      }
      value = list;
    }
  }
}

}  // namespace detail
}  // namespace tessera
