#include <cstdlib>

#include <c10/util/Exception.h>

#include <tessera/runtime/io/npy.h>

#include "framing.h"

namespace {

/// A file is either refused with its name, or every value of it can be read.
void read_npy(std::string_view file) {
  try {
    const auto array = tessera::detail::parse_npy(file, "fuzzed");
    for (int64_t index = 0; index < array.size(); ++index) {
      [[maybe_unused]] const volatile int64_t value = array[index];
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
  tessera::testing::read_raw_and_framed({reinterpret_cast<const char*>(data), size},
                                        std::string("\x93NUMPY\x01") + '\0', 2, read_npy);
  return 0;
}
