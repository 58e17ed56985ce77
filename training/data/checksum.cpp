#include <fmt/format.h>

#include <tessera/training/data/checksum.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace tessera::detail {

uint64_t checksum_of(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::string in_hex(uint64_t value) {
  return fmt::format("{:016x}", value);
}

}  // namespace tessera::detail
