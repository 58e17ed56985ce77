#pragma once

#include "support/draw.h"

namespace tessera::testing {

struct OpCase {
  std::string name;
  Tensors inputs;
  Computation computation;
};

/// Makes a case from some choices. It may be one that the plain op refuses.
using OpSampler = std::function<OpCase(Draw& draw)>;

/// Calls written out by hand, for ops whose arguments depend on each other.
std::vector<OpSampler> written_samplers();
/// A call made from the schema of each elementwise overload, with its in-place and list variants.
std::vector<OpSampler> elementwise_samplers();

}  // namespace tessera::testing
