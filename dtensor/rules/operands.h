#pragma once

#include <functional>
#include <span>

#include <tessera/dtensor/layout/layout.h>
#include <tessera/dtensor/rules/op_call.h>

namespace tessera::detail {

/// One defined tensor among an op's arguments.
struct Operand {
  size_t argument;
  /// Its place in a list argument, or -1.
  int64_t element;
  at::Tensor tensor;
};

/// An OpCall with its operands' layouts and this rank's regions. Every OpCall is a BoundCall.
struct BoundCall : OpCall {
  /// `layouts` and `regions` have an entry for each operand, or are empty. Under a rule that is
  /// `sized_by` an argument, `regions` ends with one more, for the first result.
  BoundCall(const c10::OperatorHandle& op, torch::jit::Stack& stack,
            std::span<const Layout> layouts = {}, std::span<const Region> regions = {})
      : OpCall(op, stack), layouts(layouts), regions(regions) {}

  static const BoundCall& of(const OpCall& call) { return static_cast<const BoundCall&>(call); }

  const c10::OperatorHandle& op() const { return op_; }
  const torch::jit::Stack& arguments() const { return stack_; }
  size_t operand_index(std::string_view name) const;

  std::span<const Layout> layouts;
  std::span<const Region> regions;
  /// Whether a sum over a sharded dim in half precision may round each rank's part of it.
  bool sums_in_own_dtype = false;
  /// If set, `run` calls this in place of LibTorch's kernel.
  const std::function<void(OpCall&)>* local_kernel = nullptr;
};

std::vector<Operand> operands_of(const OpCall& call);
/// Replaces the tensor arguments that are in half precision with fp32 copies.
void widen_arguments(OpCall& call);
/// Whether every shard boundary in that dim falls on a multiple of `unit`.
bool keeps_together(const OpCall& call, std::string_view name, int64_t dim, int64_t unit);

/// In a local kernel: the global sizes of an argument, and the indices that this rank holds.
const Sizes& global_sizes(const OpCall& call, std::string_view name);
const Region& held_region(const OpCall& call, std::string_view name);
const Region& held_result(const OpCall& call);

/// Calls `visit(tensor, argument, element)` for each operand.
template <typename Visit>
void for_each_placed_operand(const torch::jit::Stack& stack, Visit visit) {
  for (size_t argument = 0; argument < stack.size(); ++argument) {
    const auto& value = stack[argument];
    if (value.isTensor()) {
      if (value.toTensor().defined()) {
        visit(value.toTensor(), argument, -1);
      }
    } else if (value.isList()) {
      int64_t element = 0;
      for (const auto& item : value.toListRef()) {
        if (item.isTensor() && item.toTensor().defined()) {
          visit(item.toTensor(), argument, element);
        }
        ++element;
      }
    }
  }
}

/// Calls `visit(tensor)` for each defined tensor among the values, those in lists too.
template <typename Visit>
void for_each_operand(const torch::jit::Stack& stack, Visit visit) {
  for_each_placed_operand(stack, [&](const at::Tensor& tensor, size_t, int64_t) { visit(tensor); });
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

}  // namespace tessera::detail
