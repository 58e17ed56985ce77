#include <tessera/dtensor/rules/rule_data.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/text.h>

namespace tessera {

using namespace detail;

RuleData& RuleData::to_change(Rule& rule) {
  if (rule.data_.use_count() > 1) {
    rule.data_ = std::make_shared<RuleData>(*rule.data_);
  }
  return *rule.data_;
}

Rule detail::carrying(Rule rule, Carry carry) {
  RuleData::to_change(rule).carry = std::move(carry);
  return rule;
}

void detail::label_operand(Rule& rule, const Operand& operand, Labels labels) {
  RuleData::to_change(rule).operand_labels[{operand.argument, operand.element}] = std::move(labels);
}

Rule::Rule(std::string_view equation) : data_(std::make_shared<RuleData>()) {
  if (equation.empty()) {
    return;
  }
  const size_t arrow = equation.find("->");
  TESSERA_CHECK(arrow != std::string_view::npos, "Rule: \"{}\" has no \"->\".", equation);
  data_->input_patterns = split(equation.substr(0, arrow), ',');
  data_->output_patterns = split(equation.substr(arrow + 2), ',');
  for (const auto* patterns : {&data_->input_patterns, &data_->output_patterns}) {
    for (const std::string_view pattern : *patterns) {
      const auto is_dim = [](unsigned char letter) { return isalpha(letter) || letter == '_'; };
      TESSERA_CHECK(std::ranges::all_of(pattern.substr(pattern.starts_with('*') ? 1 : 0), is_dim),
                    "Rule: \"{}\" in \"{}\" may hold only letters, \"_\" and a leading \"*\".",
                    pattern, equation);
    }
  }
}

Rule Rule::elementwise() {
  Rule rule;
  rule.data_->elementwise = true;
  return rule.keeps_memory_order();
}

Rule Rule::composed(Composite composite) {
  Rule rule;
  rule.data_->composite = std::move(composite);
  return rule;
}

Rule& Rule::input(std::string_view names, const Labels& labels) {
  for (const auto& name : split(names)) {
    RuleData::to_change(*this).named_labels[name] = labels;
  }
  return *this;
}

Rule& Rule::output(Labels labels) {
  RuleData::to_change(*this).outputs.push_back(std::move(labels));
  return *this;
}

Rule& Rule::reduces(ReduceOp op) {
  RuleData::to_change(*this).reduction = op;
  return *this;
}

Rule& Rule::linear_in(std::string_view names) {
  RuleData::to_change(*this).linear.push_back(split(names));
  return *this;
}

Rule& Rule::linear_in_each() {
  RuleData::to_change(*this).linear_in_each = true;
  return *this;
}

Rule& Rule::copies() {
  RuleData::to_change(*this).copies = true;
  return *this;
}

Rule& Rule::adds(std::string_view name) {
  RuleData::to_change(*this).addend = name;
  return *this;
}

Rule& Rule::independent(size_t output, char label) {
  RuleData::to_change(*this).independent.emplace_back(output, label);
  return *this;
}

Rule& Rule::shape_only(std::string_view names) {
  std::ranges::copy(split(names), std::back_inserter(RuleData::to_change(*this).shape_only));
  return *this;
}

Rule& Rule::mutates(std::string_view names) {
  std::ranges::copy(split(names), std::back_inserter(RuleData::to_change(*this).mutated));
  return *this;
}

Rule& Rule::needs_elements() {
  RuleData::to_change(*this).needs_elements = true;
  return *this;
}

Rule& Rule::keeps_memory_order() {
  RuleData::to_change(*this).keeps_memory_order = true;
  return *this;
}

Rule& Rule::sized_by(std::string_view name, Sizes sizes) {
  RuleData::to_change(*this).size_argument = name;
  RuleData::to_change(*this).sizes = std::move(sizes);
  return *this;
}

Rule& Rule::locally(Kernel kernel) {
  RuleData::to_change(*this).kernel = std::move(kernel);
  return *this;
}

}  // namespace tessera
