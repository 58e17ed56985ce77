#pragma once

#include <cstddef>
#include <cstdint>

// An ordinary store first reads the memory that it replaces, which is wasted on a result too large
// to stay in the cache. Streaming stores do not.
namespace tessera::detail {

/// Whether a result of this size is better streamed.
constexpr bool is_worth_streaming(int64_t bytes) {
  return bytes >= int64_t{1} << 20;
}

/// `memcpy`. Other threads may not see the result until this one has called `finish_streaming`.
void copy_streaming(std::byte* destination, const std::byte* source, int64_t bytes);
void finish_streaming();

}  // namespace tessera::detail
