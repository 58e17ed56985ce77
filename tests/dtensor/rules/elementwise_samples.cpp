#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/runtime/support/text.h>

#include "dtensor/rules/op_samples.h"

namespace tessera::testing {
namespace {

bool is_elementwise(const c10::OperatorHandle& op) {
  static const auto untagged = detail::split(
      "__irshift__ _add_relu polar elu_backward floor_divide hardshrink_backward "
      "hardsigmoid_backward "
      "hardswish hardswish_backward hardtanh_backward leaky_relu_backward mish_backward "
      "softplus_backward "
      "softshrink_backward");
  const auto name = detail::base_name(op.schema().name());
  return op.hasTag(at::Tag::pointwise) || name.starts_with("_foreach_") ||
         std::ranges::count(untagged, name) > 0;
}

c10::IValue number_for(const c10::Argument& argument) {
  const auto type = argument.type()->str();
  if (argument.default_value() || type.ends_with('?')) {
    return argument.name() == "min" ? c10::IValue(0.5)
                                    : argument.default_value().value_or(c10::IValue());
  }
  if (type == "Scalar[]") {
    return c10::List<at::Scalar>({2, 3});
  }
  return type == "bool" ? c10::IValue(false) : type == "float" ? c10::IValue(2.0) : c10::IValue(2);
}

OpCase elementwise_case(const c10::OperatorHandle& op, Draw& draw) {
  const auto& schema = op.schema();
  const bool takes_lists = schema.name().starts_with("aten::_foreach_");
  const bool has_out = std::ranges::any_of(schema.arguments(), &c10::Argument::is_out);
  const bool needs_integers = std::ranges::any_of(
      std::array{"bitwise", "shift", "gcd", "lcm"},
      [&](auto* word) { return schema.name().find(word) != std::string::npos; });
  const bool differentiates = !has_out && draw.flag();
  const std::array shapes{draw.shape(draw.below(4)), draw.shape(2)};
  const auto operand = [&](const c10::Argument& argument, const std::vector<int64_t>& sizes) {
    if (argument.name() == "mask" || argument.name() == "condition") {
      return draw.integers(sizes, 0, 1).to(at::kBool);
    }
    if (needs_integers) {
      return draw.integers(sizes, 1, 7);
    }
    // Inside the domain of most functions, and for the others NaN on both sides.
    return (draw.integers(sizes, 1, 15).to(at::kDouble) / 16).requires_grad_(differentiates);
  };
  Tensors inputs;
  detail::Stack arguments;
  for (const auto& argument : schema.arguments()) {
    const auto type = argument.type()->str();
    if (type == "Tensor[]") {
      arguments.emplace_back(Tensors{operand(argument, shapes[0]), operand(argument, shapes[1])});
    } else if (argument.name() == "scalars" && type == "Tensor") {
      arguments.emplace_back(operand(argument, {2}).detach());
    } else if (type.starts_with("Tensor")) {
      const bool is_whole = argument.alias_info() != nullptr || arguments.empty();
      const bool is_scalar = takes_lists || argument.name() == "value";
      arguments.emplace_back(operand(argument, is_scalar  ? std::vector<int64_t>{}
                                               : is_whole ? shapes[0]
                                                          : draw.broadcastable(shapes[0])));
    } else {
      arguments.push_back(number_for(argument));
    }
  }
  detail::for_each_operand(arguments, [&](const at::Tensor& tensor) { inputs.push_back(tensor); });
  return {c10::toString(op.operator_name()), inputs, [op, arguments](const Tensors& given) {
            auto stack = arguments;
            detail::transform_operands(
                stack, [&](size_t index, const at::Tensor&) { return given[index]; });
            op.callBoxed(&stack);
            Tensors results;
            detail::for_each_operand(stack,
                                     [&](const at::Tensor& result) { results.push_back(result); });
            return results;
          }};
}

}  // namespace

std::vector<OpSampler> elementwise_samplers() {
  std::vector<OpSampler> samplers;
  for (const auto& name : ops_with_rules()) {
    if (const auto op = detail::find_op(name); is_elementwise(op)) {
      samplers.emplace_back([op](Draw& draw) { return elementwise_case(op, draw); });
    }
  }
  return samplers;
}

}  // namespace tessera::testing
