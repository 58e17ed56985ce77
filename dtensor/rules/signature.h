#pragma once

#include <tessera/dtensor/rules/rule_data.h>

namespace tessera::detail {

/// A rule applied to one call: names resolved to operands, and patterns to labels.
struct Signature {
  struct Input {
    /// One for each dim. A label whose dims differ in size is dropped, so that the op runs on whole
    /// dims and reports the mismatch itself.
    Labels labels;
    int64_t numel = 0;
    int64_t bytes = 0;
    /// Whether a linear op may run on this operand's Partial sums, given the call's dtypes and
    /// numbers. Rounding or an infinity can break linearity.
    bool is_summable = false;
    bool is_addend = false;
    bool is_shape_only = false;
    bool is_mutated = false;
  };
  struct Output {
    Labels labels;
    std::vector<int> independent_of;
  };

  Signature(const RuleData& rule, const OpCall& call);
  /// Throws if the rule names an argument that the op lacks. Built-in rules are not checked, since
  /// one of them may serve several ops with different arguments.
  static void check_names(const RuleData& rule, const c10::FunctionSchema& schema);

  std::vector<Input> inputs;
  /// Any further results are the same on every rank.
  std::vector<Output> outputs;
  std::map<int, int64_t> label_sizes;
  /// Each entry lists inputs in which the op is jointly linear.
  std::vector<std::vector<size_t>> linear;
  ReduceOp reduction;
  bool copies;
  bool needs_elements;
  bool is_elementwise;
  bool keeps_memory_order;
  std::string size_argument;
  Sizes sizes;
  Carry carry;
  Rule::Kernel kernel;
  Rule::Composite composite;

 private:
  void label_operands(const RuleData& rule, const OpCall& call,
                      const std::vector<Operand>& operands);
  void drop_inconsistent_labels(const Tensors& tensors);
};

}  // namespace tessera::detail
