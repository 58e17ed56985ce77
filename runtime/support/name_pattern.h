#pragma once

#include <algorithm>
#include <charconv>
#include <optional>

#include <fnmatch.h>

#include <tessera/runtime/support/text.h>

namespace tessera::detail {

inline std::optional<uint64_t> as_whole_number(const std::string& text) {
  uint64_t number = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  return error == std::errc() && stop == end ? std::optional(number) : std::nullopt;
}

/// A pattern that is just "[a-b]" is a range of numbers. To a shell, "[0-11]" would be 0 or 1.
inline bool matches_part(const std::string& pattern, const std::string& part) {
  if (const size_t dash = pattern.find('-');
      pattern.starts_with('[') && pattern.ends_with(']') && dash != std::string::npos) {
    const auto first = as_whole_number(pattern.substr(1, dash - 1));
    const auto last = as_whole_number(pattern.substr(dash + 1, pattern.size() - dash - 2));
    if (first && last) {
      const auto number = as_whole_number(part);
      return number && *number >= *first && *number <= *last;
    }
  }
  return fnmatch(pattern.c_str(), part.c_str(), 0) == 0;
}

/// Whether consecutive parts of a dotted name match those of `pattern`, which may have wildcards.
/// So "mlp", "layers.[0-11]" and "*.weight" all match "model.layers.5.mlp.up_proj.weight".
inline bool matches_within(const std::string& pattern, const std::string& name) {
  const auto parts = split(name, '.');
  return !std::ranges::search(parts, split(pattern, '.'), [](const auto& part, const auto& wanted) {
            return matches_part(wanted, part);
          }).empty();
}

}  // namespace tessera::detail
