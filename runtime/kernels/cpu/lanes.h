#pragma once

// Floats in the compiler's vector types, for each set of instructions. They travel by reference,
// since by value the ABI would depend on the processor.

#include <cstdint>
#include <cstring>

#include <tessera/runtime/kernels/cpu/choice.h>

/// Put it on every function and lambda that runs under `run` or `vectorised`. Such code is compiled
/// for the chosen instruction set only if it is inlined.
#define TESSERA_INLINED __attribute__((always_inline))

namespace tessera::detail {

/// Runs on any processor, slowly.
struct Portable {
  using Lanes [[gnu::vector_size(64)]] = float;
  using Words [[gnu::vector_size(64)]] = uint32_t;
  static constexpr int64_t kRegisters = 32;

  template <typename Body>
  static auto run(const Body& body) {
    return body();
  }
};

#if defined(__x86_64__)
struct Avx2 {
  using Lanes [[gnu::vector_size(32)]] = float;
  using Words [[gnu::vector_size(32)]] = uint32_t;
  static constexpr int64_t kRegisters = 16;

  template <typename Body>
  [[gnu::target("avx2,fma")]] static auto run(const Body& body) {
    return body();
  }
};

/// It has `Portable`'s vector width and register count, so any processor can test its tiling.
struct Avx512 : Portable {
  template <typename Body>
  [[gnu::target("avx512f")]] static auto run(const Body& body) {
    return body();
  }
};
#endif

template <typename Set>
inline constexpr int64_t kLanes = sizeof(typename Set::Lanes) / sizeof(float);

template <typename Lanes>
TESSERA_INLINED inline void load(Lanes& lanes, const float* data,
                                 int64_t count = sizeof(Lanes) / sizeof(float)) {
  std::memcpy(&lanes, data, count * sizeof(float));
}

template <typename Lanes>
TESSERA_INLINED inline void store(float* data, const Lanes& lanes,
                                  int64_t count = sizeof(Lanes) / sizeof(float)) {
  std::memcpy(data, &lanes, count * sizeof(float));
}

inline int64_t round_up(int64_t count, int64_t unit) {
  return (count + unit - 1) / unit * unit;
}

/// Calls `body(set)`, compiled for the set of instructions that is in use.
template <typename Body>
auto vectorised(const Body& body) {
  const auto with = [&](auto set) { return set.run([&]() TESSERA_INLINED { return body(set); }); };
#if defined(__x86_64__)
  if (instructions() != Instructions::Portable) {
    return instructions() == Instructions::Avx512 ? with(Avx512()) : with(Avx2());
  }
#endif
  return with(Portable());
}

}  // namespace tessera::detail
