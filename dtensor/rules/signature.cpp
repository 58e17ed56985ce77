#include <ranges>
#include <set>

#include <tessera/dtensor/rules/signature.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/narrow_sums.h>

namespace tessera::detail {
namespace {

/// Labels of "*" dims count up from here, from the right. Letters lie below.
constexpr int kFirstBroadcastLabel = 1000;

bool is_broadcast(Label label) {
  return label.id >= kFirstBroadcastLabel;
}

Labels parse(std::string_view pattern, int64_t star_dims) {
  Labels labels;
  for (const char letter : pattern) {
    if (letter != '*') {
      labels.push_back(letter == '_' ? Label{} : Label{letter});
      continue;
    }
    for (int64_t remaining = star_dims; remaining-- > 0;) {
      labels.push_back({kFirstBroadcastLabel + static_cast<int>(remaining)});
    }
  }
  return labels;
}

bool holds_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type->containedTypes(), holds_tensors);
}

bool contains(const std::vector<std::string>& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

/// The casts and numbers in a call, which can keep Partial sums from passing through a linear op.
struct Arithmetic {
  Arithmetic(const OpCall& call, const std::vector<Operand>& operands) {
    const auto& arguments = call.schema().arguments();
    for (const auto& operand : operands) {
      const auto dtype = operand.tensor.scalar_type();
      has_fractions |= !at::isIntegralType(dtype, /*includeBool=*/true);
      if (const auto* alias = arguments[operand.argument].alias_info();
          !result && alias != nullptr && alias->isWrite()) {
        result = dtype;
      }
    }
    for (const auto& value : BoundCall::of(call).arguments()) {
      has_fractions |= value.isDouble() || value.isComplexDouble();
      has_infinity |= (value.isDouble() || value.isComplexDouble()) &&
                      !std::isfinite(std::abs(value.toScalar().toComplexDouble()));
    }
    if (call.has("dtype") && call["dtype"].isInt()) {
      result = call["dtype"].toScalarType();
    }
  }

  /// Whether Partial sums of `dtype` may pass through the op. Terms that cancel each other must not
  /// be rounded separately, nor multiplied by infinity.
  bool keeps_sums_of(at::ScalarType dtype) const {
    if (dtype == at::kLong) {
      return !has_fractions && result.value_or(dtype) == dtype;
    }
    if (has_infinity || at::isIntegralType(dtype, /*includeBool=*/true)) {
      return false;
    }
    if (!result || *result == dtype) {
      return true;
    }
    const auto precision = [](at::ScalarType type) {
      return at::elementSize(c10::toRealValueType(type));
    };
    const bool is_asked_for = *result == narrow_sum_dtype && narrow_sum_dtype != at::kFloat;
    return !at::isIntegralType(*result, /*includeBool=*/true) &&
           (is_asked_for ||
            precision(*result) >= std::max<size_t>(precision(dtype), sizeof(float)));
  }

  /// The dtype of the result, where the call sets one.
  std::optional<at::ScalarType> result;
  bool has_fractions = false;
  bool has_infinity = false;
};

}  // namespace

Signature::Signature(const RuleData& rule, const OpCall& call)
    : reduction(rule.reduction),
      copies(rule.copies),
      needs_elements(rule.needs_elements),
      is_elementwise(rule.elementwise),
      keeps_memory_order(rule.keeps_memory_order),
      size_argument(rule.size_argument),
      sizes(rule.sizes),
      carry(rule.carry),
      kernel(rule.kernel),
      composite(rule.composite) {
  const auto operands = operands_of(call);
  const Arithmetic arithmetic(call, operands);
  Tensors tensors;
  linear.resize(rule.linear.size() + (copies ? 1 : 0));
  for (const auto& operand : operands) {
    const auto& argument = call.schema().arguments()[operand.argument];
    const auto& tensor = tensors.emplace_back(operand.tensor);
    const size_t index = inputs.size();
    inputs.push_back({
        .numel = tensor.numel(),
        .bytes = tensor.numel() * tensor.element_size(),
        .is_summable = arithmetic.keeps_sums_of(tensor.scalar_type()),
        .is_addend = argument.name() == rule.addend,
        .is_shape_only = contains(rule.shape_only, argument.name()),
        .is_mutated = (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
                      contains(rule.mutated, argument.name()),
    });
    for (size_t group = 0; group < rule.linear.size() + (copies ? 1 : 0); ++group) {
      if (group == rule.linear.size() || contains(rule.linear[group], argument.name())) {
        linear[group].push_back(index);
      }
    }
    if (rule.linear_in_each && !inputs.back().is_addend) {
      linear.push_back({index});
    }
  }
  for (size_t index = 0; index < inputs.size(); ++index) {
    for (auto& group : linear) {
      if (inputs[index].is_addend && std::ranges::count(group, index) == 0) {
        group.push_back(index);
      }
    }
  }
  label_operands(rule, call, operands);
  drop_inconsistent_labels(tensors);
  for (const auto& [output, label] : rule.independent) {
    outputs.at(output).independent_of.push_back(label);
  }
}

void Signature::check_names(const RuleData& rule, const c10::FunctionSchema& schema) {
  std::vector<std::string> names{rule.addend, rule.size_argument};
  std::ranges::copy(std::views::keys(rule.named_labels), std::back_inserter(names));
  auto lists = rule.linear;
  lists.insert(lists.end(), {rule.shape_only, rule.mutated});
  std::ranges::copy(std::views::join(lists), std::back_inserter(names));
  for (const auto& name : names) {
    TESSERA_CHECK(name.empty() || schema.argumentIndexWithName(name),
                  "a rule names \"{}\", which is no argument of {}.", name, c10::toString(schema));
  }
}

void Signature::label_operands(const RuleData& rule, const OpCall& call,
                               const std::vector<Operand>& operands) {
  const auto& arguments = call.schema().arguments();
  int64_t widest_star = 0;
  for (size_t index = 0; index < operands.size(); ++index) {
    const auto& operand = operands[index];
    const int64_t ndim = operand.tensor.dim();
    auto& labels = inputs[index].labels;
    const auto named = rule.named_labels.find(arguments[operand.argument].name());
    std::string_view pattern = rule.elementwise && named == rule.named_labels.end() ? "*" : "";
    if (!rule.input_patterns.empty()) {
      const size_t position =
          std::ranges::count_if(std::span(arguments).first(operand.argument),
                                [](const auto& earlier) { return holds_tensors(earlier.type()); });
      if (position < rule.input_patterns.size()) {
        pattern = rule.input_patterns[position];
      }
    }
    const int64_t star_dims = pattern.starts_with('*') ? ndim + 1 - std::ssize(pattern) : 0;
    widest_star = std::max(widest_star, star_dims);
    labels = parse(pattern, star_dims);
    if (named != rule.named_labels.end()) {
      labels = named->second;
    }
    if (const auto own = rule.operand_labels.find({operand.argument, operand.element});
        own != rule.operand_labels.end()) {
      labels = own->second;
    }
    labels.resize(ndim);
  }
  for (const auto& pattern : rule.output_patterns) {
    outputs.push_back({parse(pattern, widest_star)});
  }
  if (rule.elementwise) {
    outputs.assign(call.schema().returns().size(), {parse("*", widest_star)});
  }
  for (const auto& labels : rule.outputs) {
    outputs.push_back({labels});
  }
}

void Signature::drop_inconsistent_labels(const Tensors& tensors) {
  const auto for_each_label = [&](auto visit) {
    for (size_t index = 0; index < inputs.size(); ++index) {
      for (int64_t dim = 0; dim < tensors[index].dim(); ++dim) {
        if (auto& label = inputs[index].labels[dim]; label.id >= 0) {
          visit(label, tensors[index].size(dim));
        }
      }
    }
  };
  for_each_label([&](Label label, int64_t size) {
    auto& known = label_sizes.try_emplace(label.id, size / label.scale).first->second;
    known = known == 1 ? size / label.scale : known;
  });
  std::set<int> inconsistent;
  for_each_label([&](Label& label, int64_t size) {
    if (size == label_sizes[label.id] * label.scale) {
      return;
    }
    if (size == 1 && is_broadcast(label)) {
      label = {};
    } else {
      inconsistent.insert(label.id);
    }
  });
  for_each_label(
      [&](Label& label, int64_t) { label = inconsistent.contains(label.id) ? Label{} : label; });
}

}  // namespace tessera::detail
