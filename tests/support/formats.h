#pragma once

#include "support/common.h"

// File formats spelled out from their specifications, so that no reader is checked by our writer.
namespace tessera::testing {

inline std::string little_endian(uint64_t value, int width) {
  std::string bytes;
  for (int byte = 0; byte < width; ++byte) {
    bytes += static_cast<char>(value >> (8 * byte));
  }
  return bytes;
}

inline std::string safetensors_bytes(const std::string& header, const std::string& data = "") {
  return little_endian(header.size(), 8) + header + data;
}

inline std::string npy_bytes(const std::string& header, const std::string& data, char version = 1) {
  return std::string("\x93NUMPY") + version + '\0' +
         little_endian(header.size(), version == 1 ? 2 : 4) + header + data;
}

inline std::string npy_header(const std::string& dtype, const std::string& shape) {
  return "{'descr': '" + dtype + "', 'fortran_order': False, 'shape': " + shape + ", }    \n";
}

/// A whole file of little-endian integers, such as "<i4".
inline std::string npy_of(const std::vector<int64_t>& values, const std::string& dtype = "<i4") {
  std::string data;
  for (const int64_t value : values) {
    data += little_endian(value, dtype[2] - '0');
  }
  return npy_bytes(npy_header(dtype, "(" + std::to_string(values.size()) + ",)"), data);
}

}  // namespace tessera::testing
