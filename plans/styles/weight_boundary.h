#pragma once

#include <tessera/plans/parallelize.h>

namespace tessera::detail {

/// Gives a distributed parameter a boundary. Tied layers may each give one, and those are merged.
void set_weight_boundary(const at::Tensor& parameter, WeightBoundary boundary);

}  // namespace tessera::detail
