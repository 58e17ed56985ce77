#include <atomic>
#include <cstdlib>
#include <mutex>

#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <tessera/dtensor/support/allocator.h>

namespace tessera::detail {
namespace {

/// Each growth of the heap leaves one huge page's worth in small pages.
constexpr int kHeapGrowthBytes = 64 << 20;

/// Allocates as `inner` does, and marks what the heap has grown by before a tensor touches it.
class HugePageAllocator final : public c10::Allocator {
 public:
  explicit HugePageAllocator(c10::Allocator& inner) : inner_(inner) {}

  c10::DataPtr allocate(size_t bytes) override {
    auto block = inner_.allocate(bytes);
    if (char* const end = end_of_heap(); end > marked_.load(std::memory_order_relaxed)) {
      if (char* const begin = marked_.exchange(end); begin < end) {
        madvise(begin, end - begin, MADV_HUGEPAGE);
      }
    }
    return block;
  }

  c10::DeleterFnPtr raw_deleter() const override { return inner_.raw_deleter(); }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    inner_.copy_data(target, source, bytes);
  }

 private:
  static char* end_of_heap() {
    auto* const end = static_cast<char*>(sbrk(0));
    return end - reinterpret_cast<uintptr_t>(end) % getpagesize();
  }

  c10::Allocator& inner_;
  std::atomic<char*> marked_ = end_of_heap();
};

}  // namespace

void tune_host_memory() {
  static std::once_flag once;
  if (std::getenv("MALLOC_MMAP_THRESHOLD_") != nullptr) {
    return;
  }
  std::call_once(once, [] {
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, -1);
    mallopt(M_TOP_PAD, kHeapGrowthBytes);
    // Never destroyed, since tensors may be made until the process ends.
    static auto* const allocator = new HugePageAllocator(*c10::GetCPUAllocator());
    c10::SetCPUAllocator(allocator);
  });
}

}  // namespace tessera::detail
