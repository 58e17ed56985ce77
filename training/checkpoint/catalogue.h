#pragma once

#include <set>

#include <tessera/plans/state_dict.h>
#include <tessera/runtime/world.h>

namespace tessera::detail {

/// The tensors of all ranks. The ranks of a mesh have the same ones, but stages differ.
struct Catalogue {
  /// Every rank must call it.
  Catalogue(const World& world, const StateDict& state);

  Shapes shapes;
  /// The names that this rank's stage saves. A tensor that several stages hold belongs to the one
  /// with the lowest rank.
  std::set<std::string> own;
  /// The lowest rank that has the same tensors as this one.
  int64_t leader = 0;
};

}  // namespace tessera::detail
