#include <cstdlib>

#include <tessera/runtime/io/safetensors.h>
#include <tessera/runtime/support/values.h>

#include "framing.h"

namespace {

/// A file is either refused with its name, or every tensor of it reads as exactly its bytes.
void read_safetensors(std::string_view file) {
  using namespace tessera::detail;
  try {
    for (const auto& [name, stored] : parse_safetensors(file, "fuzzed")) {
      if (bytes_of(stored.read(whole_region(stored.sizes))) != stored.bytes) {
        std::abort();
      }
    }
  } catch (const c10::Error& error) {
    if (!error.msg().starts_with("fuzzed")) {
      std::abort();
    }
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tessera::testing::read_raw_and_framed({reinterpret_cast<const char*>(data), size}, "", 8,
                                        read_safetensors);
  return 0;
}
