#include <tessera/dtensor/rules/rule.h>
#include <tessera/dtensor/support/error.h>

namespace tessera {

using detail::split;

std::vector<std::string> detail::split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
    end = text.find(separator);
    parts.emplace_back(text.substr(0, end));
  }
  return parts;
}

Rule::Rule(std::string_view equation) {
  if (equation.empty()) {
    return;
  }
  const size_t arrow = equation.find("->");
  TESSERA_CHECK(arrow != std::string_view::npos, "Rule: \"{}\" has no \"->\".", equation);
  input_patterns_ = split(equation.substr(0, arrow), ',');
  output_patterns_ = split(equation.substr(arrow + 2), ',');
  for (const auto* patterns : {&input_patterns_, &output_patterns_}) {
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
  rule.elementwise_ = true;
  return rule.keeps_memory_order();
}

Rule Rule::composed(Composite composite) {
  Rule rule;
  rule.composite_ = std::move(composite);
  return rule;
}

Rule& Rule::input(std::string_view names, const Labels& labels) {
  for (const auto& name : split(names)) {
    named_labels_[name] = labels;
  }
  return *this;
}

Rule& Rule::input(const Operand& operand, Labels labels) {
  operand_labels_.emplace_back(operand, std::move(labels));
  return *this;
}

Rule& Rule::output(Labels labels) {
  outputs_.push_back(std::move(labels));
  return *this;
}

Rule& Rule::reduces(ReduceOp op) {
  reduction_ = op;
  return *this;
}

Rule& Rule::linear_in(std::string_view names) {
  linear_.push_back(split(names));
  return *this;
}

Rule& Rule::linear_in_each() {
  linear_in_each_ = true;
  return *this;
}

Rule& Rule::copies() {
  copies_ = true;
  return *this;
}

Rule& Rule::adds(std::string_view name) {
  addend_ = name;
  return *this;
}

Rule& Rule::independent(size_t output, char label) {
  independent_.emplace_back(output, label);
  return *this;
}

Rule& Rule::shape_only(std::string_view names) {
  shape_only_ = split(names);
  return *this;
}

Rule& Rule::mutates(std::string_view names) {
  mutated_ = split(names);
  return *this;
}

Rule& Rule::needs_elements() {
  needs_elements_ = true;
  return *this;
}

Rule& Rule::keeps_memory_order() {
  keeps_memory_order_ = true;
  return *this;
}

Rule& Rule::sized_by(std::string_view name, detail::Sizes sizes) {
  size_argument_ = name;
  sizes_ = std::move(sizes);
  return *this;
}

Rule& Rule::carries(Carry carry) {
  carry_ = std::move(carry);
  return *this;
}

Rule& Rule::locally(Kernel kernel) {
  kernel_ = std::move(kernel);
  return *this;
}

}  // namespace tessera
