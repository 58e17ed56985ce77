#pragma once

#include <tessera/plans/infer/flow.h>

namespace tessera::detail {

/// The flows from column layers to row layers, of which no two shard a weight differently.
std::vector<Flow> find_pairs(const ModuleTrace& trace, int64_t degree);

/// The bytes of a parameter on the one of `degree` ranks that holds the most.
int64_t largest_shard_bytes(const TracedValue& parameter, const Shard& shard, int64_t degree);

}  // namespace tessera::detail
