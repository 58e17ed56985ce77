#pragma once

#include <cstdint>

namespace tessera::detail {

/// A common distribution as plain numbers, since a GPU's kernel cannot call a `std::function`.
struct Formula {
  enum class Kind : uint8_t {
    /// `min(shift + scale * floor(level * steps) / steps, top)`.
    Uniform,
    /// `shift + scale * ndtri(level)`.
    Normal,
    /// `scale` where the level is below `chance`, and zero elsewhere.
    Bernoulli
  };

  Kind kind;
  double shift = 0;
  double scale = 1;
  double steps = 0;
  double top = 0;
  double chance = 0;
};

}  // namespace tessera::detail
