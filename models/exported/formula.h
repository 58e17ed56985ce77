#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace tessera::detail::pt2 {

/// The values of the names in a formula. Each gives nothing for a name that it does not know.
struct FormulaNames {
  std::function<std::optional<int64_t>(const std::string& symbol)> symbol;
  std::function<std::optional<int64_t>(const std::string& input, int64_t dim)> input_size;
};

/// The value of a formula on whole numbers, in either form that an export has: a size such as
/// "Mul(Integer(2), Symbol('s0'))", or a condition such as "L['x'].size()[1] % 4 == 0". True is 1.
/// Nothing if the text has anything else, is nested deeper than 32 levels, or overflows.
std::optional<int64_t> evaluate_formula(std::string_view text, const FormulaNames& names);

/// Python's `left op right` for one of + - * // % and the comparisons. Nothing if it has no value.
std::optional<int64_t> apply_to_integers(std::string_view op, int64_t left, int64_t right);

}  // namespace tessera::detail::pt2
