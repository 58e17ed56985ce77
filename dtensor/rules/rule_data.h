#pragma once

#include <map>

#include <tessera/dtensor/rule.h>
#include <tessera/dtensor/rules/operands.h>

namespace tessera::detail {

using Label = Rule::Label;
using Labels = Rule::Labels;
/// Maps the operands' states on one mesh axis to the results' states. Returns nothing if the op
/// cannot run on the operands as they are.
using Carry = std::function<std::optional<AxisStates>(const AxisStates&)>;

/// All that a Rule has been told.
struct RuleData {
  using Names = std::vector<std::string>;

  static const RuleData& of(const Rule& rule) { return *rule.data_; }
  static RuleData& to_change(Rule& rule);

  Names input_patterns;
  Names output_patterns;
  bool elementwise = false;
  std::map<std::string, Labels> named_labels;
  /// Labels of single tensors in list arguments, keyed by the argument and the place in its list.
  std::map<std::pair<size_t, int64_t>, Labels> operand_labels;
  std::vector<Labels> outputs;
  ReduceOp reduction = ReduceOp::Sum;
  std::vector<Names> linear;
  bool linear_in_each = false;
  bool copies = false;
  std::string addend;
  std::vector<std::pair<size_t, int>> independent;
  Names shape_only;
  Names mutated;
  bool needs_elements = false;
  bool keeps_memory_order = false;
  std::string size_argument;
  Sizes sizes;
  Carry carry;
  Rule::Kernel kernel;
  Rule::Composite composite;
};

/// Adds a `Carry` to the rule of an op that rearranges a sharded dim, which labels cannot express.
Rule carrying(Rule rule, Carry carry);
/// Labels one tensor of a list argument.
void label_operand(Rule& rule, const Operand& operand, Labels labels);

}  // namespace tessera::detail
