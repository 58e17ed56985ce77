#pragma once

#include <algorithm>

#include <fnmatch.h>

#include <tessera/runtime/support/text.h>

namespace tessera::detail {

/// Whether consecutive parts of a dotted name match those of `pattern`, which may have wildcards.
/// So "mlp", "layers.[01]" and "*.weight" all match "model.layers.0.mlp.up_proj.weight".
inline bool matches_within(const std::string& pattern, const std::string& name) {
  const auto parts = split(name, '.');
  return !std::ranges::search(parts, split(pattern, '.'), [](const auto& part, const auto& wanted) {
            return fnmatch(wanted.c_str(), part.c_str(), 0) == 0;
          }).empty();
}

}  // namespace tessera::detail
