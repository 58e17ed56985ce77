#include <algorithm>
#include <array>
#include <charconv>
#include <vector>

#include <tessera/models/exported/formula.h>

namespace tessera::detail::pt2 {
namespace {

class FormulaReader {
 public:
  struct Unknown {};

  FormulaReader(std::string_view text, const FormulaNames& names) : text_(text), names_(names) {}

  int64_t read_all() {
    const int64_t value = read_level(0);
    require(text_.find_first_not_of(' ') == std::string_view::npos);
    return value;
  }

 private:
  static void require(bool holds) {
    if (!holds) {
      throw Unknown();
    }
  }

  static int64_t known(const std::optional<int64_t>& value) {
    require(value.has_value());
    return value.value();
  }

  bool take(std::string_view token) {
    text_.remove_prefix(std::min(text_.find_first_not_of(' '), text_.size()));
    const bool is_next = text_.starts_with(token);
    text_.remove_prefix(is_next ? token.size() : 0);
    return is_next;
  }

  std::string take_until(char end) {
    const size_t length = text_.find(end);
    require(length != std::string_view::npos);
    std::string taken(text_.substr(0, length));
    text_.remove_prefix(length + 1);
    return taken;
  }

  /// Operators by how tightly they bind. One that starts another comes after it.
  int64_t read_level(size_t level) {
    static const std::array<std::vector<std::string_view>, 5> kLevels{
        {{"or"}, {"and"}, {"==", "!=", "<=", ">=", "<", ">"}, {"+", "-"}, {"*", "//", "%"}}};
    constexpr size_t kComparisons = 2;
    if (level == kLevels.size()) {
      return read_term();
    }
    const auto& ops = kLevels[level];
    int64_t value = read_level(level + 1);
    for (bool is_first = true;; is_first = false) {
      const auto op = std::ranges::find_if(ops, [&](auto token) { return take(token); });
      if (op == ops.end()) {
        return value;
      }
      // Python reads a chain of comparisons in a way of its own.
      require(is_first || level != kComparisons);
      const int64_t right = read_level(level + 1);
      value = *op == "or"    ? int64_t{value != 0 || right != 0}
              : *op == "and" ? int64_t{value != 0 && right != 0}
                             : known(apply_to_integers(*op, value, right));
    }
  }

  int64_t read_term() {
    constexpr int kDeepest = 32;
    require(++depth_ <= kDeepest);
    const int64_t value = read_atom();
    --depth_;
    return value;
  }

  int64_t read_atom() {
    if (take("-")) {
      return known(apply_to_integers("-", 0, read_term()));
    }
    if (take("Symbol('")) {
      const auto name = take_until('\'');
      take_until(')');
      return known(names_.symbol ? names_.symbol(name) : std::nullopt);
    }
    if (take("L['")) {
      const auto name = take_until('\'');
      require(take("].size()["));
      const int64_t dim = read_term();
      require(take("]"));
      return known(names_.input_size ? names_.input_size(name, dim) : std::nullopt);
    }
    for (const std::string_view opening : {"(", "Integer(", "Add(", "Mul(", "max(", "min("}) {
      if (take(opening)) {
        return read_arguments(opening);
      }
    }
    int64_t value = 0;
    const auto [end, error] = std::from_chars(text_.data(), text_.data() + text_.size(), value);
    require(error == std::errc());
    text_.remove_prefix(end - text_.data());
    return value;
  }

  int64_t read_arguments(std::string_view opening) {
    int64_t value = read_level(0);
    while (take(",")) {
      const int64_t next = read_level(0);
      require(opening != "(" && opening != "Integer(");
      value = opening == "max(" ? std::max(value, next)
              : opening == "min("
                  ? std::min(value, next)
                  : known(apply_to_integers(opening == "Add(" ? "+" : "*", value, next));
    }
    require(take(")"));
    return value;
  }

  std::string_view text_;
  const FormulaNames& names_;
  int depth_ = 0;
};

}  // namespace

std::optional<int64_t> apply_to_integers(std::string_view op, int64_t left, int64_t right) {
  int64_t result = 0;
  if (op == "+" || op == "-" || op == "*") {
    const bool overflows = op == "+"   ? __builtin_add_overflow(left, right, &result)
                           : op == "-" ? __builtin_sub_overflow(left, right, &result)
                                       : __builtin_mul_overflow(left, right, &result);
    return overflows ? std::nullopt : std::optional(result);
  }
  if (op == "//" || op == "%") {
    if (right == 0 || (left == INT64_MIN && right == -1)) {
      return std::nullopt;
    }
    // Python rounds down, where C++ rounds towards zero.
    const bool differs = left % right != 0 && (left < 0) != (right < 0);
    return op == "%" ? left % right + (differs ? right : 0) : left / right - (differs ? 1 : 0);
  }
  const bool holds = left == right  ? op == "==" || op == "<=" || op == ">="
                     : left < right ? op == "!=" || op.starts_with('<')
                                    : op == "!=" || op.starts_with('>');
  return holds ? 1 : 0;
}

std::optional<int64_t> evaluate_formula(std::string_view text, const FormulaNames& names) {
  try {
    return FormulaReader(text, names).read_all();
  } catch (const FormulaReader::Unknown&) {
    return std::nullopt;
  }
}

}  // namespace tessera::detail::pt2
