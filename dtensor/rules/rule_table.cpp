#include <numeric>

#include <ATen/ATen.h>

#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/text.h>
#include <tessera/runtime/support/values.h>

namespace tessera::detail {

const RuleTable& RuleTable::builtin() {
  static const RuleTable* const table = [] {
    auto* rules = new RuleTable;
    for (const auto add :
         {add_pointwise_rules, add_matmul_rules, add_reduction_rules, add_view_rules,
          add_copy_rules, add_indexing_rules, add_advanced_indexing_rules, add_normalization_rules,
          add_attention_rules, add_loss_rules, add_scan_rules, add_convolution_rules,
          add_random_rules}) {
      add(*rules);
    }
    return rules;
  }();
  return *table;
}

Rule& RuleTable::operator()(std::string_view names, std::string_view equation) {
  return (*this)(names, Rule(equation));
}

Rule& RuleTable::operator()(std::string_view names, Rule rule) {
  const auto shared = std::make_shared<Rule>(std::move(rule));
  (*this)(names, [shared](const OpCall&) { return *shared; });
  return *shared;
}

void RuleTable::operator()(std::string_view names, const RuleFunction& function) {
  for (const auto& name : split(names)) {
    rules_[name] = function;
  }
}

const RuleFunction* RuleTable::find(const std::string& name) const {
  const auto found = rules_.find(name);
  return found == rules_.end() ? nullptr : &found->second;
}

std::string base_name(std::string_view op_name) {
  op_name.remove_prefix(op_name.find("::") + 2);
  if (op_name.ends_with('_') && !op_name.ends_with("__")) {
    op_name.remove_suffix(1);
  }
  return std::string(op_name);
}

Labels label_dims(int64_t ndim, const Sizes& whole) {
  Labels labels(ndim);
  for (int dim = 0; dim < ndim; ++dim) {
    labels[dim].id = std::ranges::count(whole, dim) > 0 ? -1 : dim;
  }
  return labels;
}

Sizes all_dims(int64_t ndim) {
  Sizes dims(ndim);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

Labels broadcast_labels(const at::Tensor& tensor, const Labels& labels, at::IntArrayRef sizes) {
  Labels own(tensor.defined() ? tensor.dim() : 0);
  for (size_t back = 1; back <= std::min(own.size(), labels.size()); ++back) {
    if (tensor.sizes()[own.size() - back] != 1 || sizes[sizes.size() - back] == 1) {
      own[own.size() - back] = labels[labels.size() - back];
    }
  }
  return own;
}

RuleFunction rounding_once(RuleFunction rule, bool (*summed)(const OpCall& call)) {
  return [rule = std::move(rule), summed](const OpCall& call) {
    const auto self = call.tensor();
    const auto dtype = call.has("dtype") ? call["dtype"].toScalarType() : self.scalar_type();
    // A 0-dim result is all-reduced at once anyway, so summing it in fp32 costs nothing.
    const auto dims = call.integers("dim");
    const bool is_total = !call.has("mat2") && !call.has("vec") && !call.has("batch2") &&
                          !call.flag("keepdim") && (dims.empty() || std::ssize(dims) == self.dim());
    // Operands of two dtypes are for the op's own kernel to refuse.
    const auto is_alike = [&](const Operand& operand) {
      return operand.tensor.dtype() == self.dtype();
    };
    if (!is_half_precision(dtype) || (!is_total && BoundCall::of(call).sums_in_own_dtype) ||
        call.has("out_dtype") || !std::ranges::all_of(operands_of(call), is_alike) ||
        !summed(call)) {
      return rule(call);
    }
    return Rule::composed([dtype](OpCall& global, Rule::Reduce /*reduced*/) {
      if (global.schema().argumentIndexWithName("dtype")) {
        global.set("self", global.tensor().to(dtype));
        global.set("dtype", at::kFloat);
      } else {
        widen_arguments(global);
      }
      return Tensors{global.run()[0].to(dtype)};
    });
  };
}

}  // namespace tessera::detail
