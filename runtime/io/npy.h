#pragma once

#include <cstdint>
#include <string_view>

namespace tessera::detail {

/// Integers of any width and byte order, read in place.
struct IntegerArray {
  int64_t size() const { return std::ssize(bytes) / width; }
  /// An unsigned value past the range of int64_t comes out negative.
  int64_t operator[](int64_t index) const;

  std::string_view bytes;
  int width = 1;
  bool is_signed = false;
  bool is_big_endian = false;
};

bool is_npy(std::string_view file);

/// The 1-D integer array in the bytes of a .npy file of version 1 to 3, with every bound checked.
/// The header may have 64 KiB. Errors start with `source`.
IntegerArray parse_npy(std::string_view file, std::string_view source);

}  // namespace tessera::detail
