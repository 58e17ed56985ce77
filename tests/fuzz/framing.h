#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tessera::testing {

/// Gives `read` the input itself, and then a file made of `start`, the length of the input's first
/// line in `width` bytes, and the input. Mutations alone would rarely keep that length right.
template <typename Read>
void read_raw_and_framed(std::string_view input, std::string_view start, int width, Read read) {
  read(input);
  std::string file(start);
  const uint64_t length = std::min(input.find('\n'), input.size() - 1) + 1;
  for (int byte = 0; byte < width; ++byte) {
    file += static_cast<char>(length >> (8 * byte));
  }
  file += input;
  // No spare capacity, so that the sanitizer sees a read of even one byte past the end.
  const std::vector<char> exact(file.begin(), file.end());
  read({exact.data(), exact.size()});
}

}  // namespace tessera::testing
