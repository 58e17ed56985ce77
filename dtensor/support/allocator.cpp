#include <cstdlib>

#include <malloc.h>

#include <tessera/dtensor/support/allocator.h>

namespace tessera::detail {

void keep_freed_memory() {
  if (std::getenv("MALLOC_MMAP_THRESHOLD_") == nullptr) {
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, -1);
  }
}

}  // namespace tessera::detail
