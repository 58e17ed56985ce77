#pragma once

#include <unordered_map>

#include <tessera/dtensor/rules/rule_data.h>

namespace tessera::detail {

/// The built-in rules, by op name without "aten::" and without an overload. A rule also serves the
/// op's in-place and out= variants. The rules of foreach ops are in dispatch/variants.cpp.
class RuleTable {
 public:
  static const RuleTable& builtin();

  /// `names` are separated by spaces. A later rule for a name replaces an earlier one.
  Rule& operator()(std::string_view names, std::string_view equation);
  Rule& operator()(std::string_view names, Rule rule);
  void operator()(std::string_view names, const RuleFunction& function);

  const RuleFunction* find(const std::string& name) const;

 private:
  std::unordered_map<std::string, RuleFunction> rules_;
};

/// "add" for "aten::add_".
std::string base_name(std::string_view op_name);

/// Labels 0, 1, ... for `ndim` dims, except that those in `whole` get none.
Labels label_dims(int64_t ndim, const Sizes& whole = {});
/// 0, 1, ... up to `ndim`.
Sizes all_dims(int64_t ndim);
/// The labels of a tensor that broadcasts against `labels`.
Labels broadcast_labels(const at::Tensor& tensor, const Labels& labels, at::IntArrayRef sizes);
/// The arguments "start" and "end", as `slice` clamps them to a dim of `size`.
Interval slice_bounds(const OpCall& call, int64_t size);
/// Wraps the rule of an op that takes a sum. Over a sharded dim in half precision each rank would
/// round its own part, so there the op runs in fp32, unless `BoundCall::sums_in_own_dtype` is set.
/// `summed` says whether a summed dim is sharded.
RuleFunction rounding_once(RuleFunction rule, bool (*summed)(const OpCall& call));
/// Throws if a random op was given a generator.
void refuse_generator(const OpCall& call);

void add_pointwise_rules(RuleTable& rule);
void add_matmul_rules(RuleTable& rule);
void add_reduction_rules(RuleTable& rule);
void add_view_rules(RuleTable& rule);
void add_copy_rules(RuleTable& rule);
void add_indexing_rules(RuleTable& rule);
void add_advanced_indexing_rules(RuleTable& rule);
void add_normalization_rules(RuleTable& rule);
void add_attention_rules(RuleTable& rule);
void add_loss_rules(RuleTable& rule);
void add_scan_rules(RuleTable& rule);
void add_convolution_rules(RuleTable& rule);
void add_random_rules(RuleTable& rule);

}  // namespace tessera::detail
