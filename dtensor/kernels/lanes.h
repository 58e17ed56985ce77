#pragma once

// Sixteen floats in the compiler's vector type. Code on them runs on any processor, and is fast
// with AVX-512. They travel by reference, since by value the ABI would depend on the processor.

#include <cstdint>
#include <cstring>

/// For all that `vectorised` runs, which gets AVX-512 only by being inlined.
#define TESSERA_INLINED __attribute__((always_inline))

namespace tessera::detail {

inline constexpr int64_t kLanes = 16;
using Lanes [[gnu::vector_size(kLanes * sizeof(float))]] = float;

TESSERA_INLINED inline void load(Lanes& lanes, const float* data, int64_t count = kLanes) {
  std::memcpy(&lanes, data, count * sizeof(float));
}

TESSERA_INLINED inline void store(float* data, const Lanes& lanes, int64_t count = kLanes) {
  std::memcpy(data, &lanes, count * sizeof(float));
}

inline int64_t round_up(int64_t count, int64_t unit) {
  return (count + unit - 1) / unit * unit;
}

#if defined(__x86_64__)
template <typename Body>
[[gnu::target("avx512f")]] auto with_avx512(const Body& body) {
  return body();
}
#endif

template <typename Body>
auto vectorised(const Body& body) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) {
    return with_avx512(body);
  }
#endif
  return body();
}

}  // namespace tessera::detail
