#pragma once

#include <optional>

#include <c10/core/ScalarType.h>

namespace tessera::detail {

/// Set while this thread looks up embeddings that it will round to this dtype straight away. The
/// table, or the rows, may then be rounded before they travel, which gives the same values.
inline thread_local std::optional<c10::ScalarType> rounded_lookup_dtype;

}  // namespace tessera::detail
