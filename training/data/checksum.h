#pragma once

#include <cstdint>
#include <string>

namespace tessera::detail {

/// XXH3-64.
uint64_t checksum_of(std::string_view bytes, uint64_t seed = 0);
/// In 16 digits.
std::string in_hex(uint64_t value);

}  // namespace tessera::detail
