#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace tessera::detail {

/// Folds `value` into `hash`. The result is the same in every process.
constexpr uint64_t mix(uint64_t hash, uint64_t value) {
  uint64_t bits = (hash ^ (hash >> 29)) * 0x9e3779b97f4a7c15ULL + value + 0x632be59bd9b4e019ULL;
  bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93ULL;
  return bits ^ (bits >> 32);
}

template <typename Integers>
uint64_t mix_all(uint64_t hash, const Integers& values) {
  hash = mix(hash, values.size());
  for (const auto value : values) {
    hash = mix(hash, static_cast<uint64_t>(value));
  }
  return hash;
}

inline uint64_t mix_bytes(uint64_t hash, std::string_view bytes) {
  for (; bytes.size() >= sizeof(uint64_t); bytes.remove_prefix(sizeof(uint64_t))) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data(), sizeof(word));
    hash = mix(hash, word);
  }
  return mix_all(hash, bytes);
}

}  // namespace tessera::detail
