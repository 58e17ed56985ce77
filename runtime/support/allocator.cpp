#include <atomic>
#include <cstdlib>
#include <mutex>

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <malloc.h>
#include <pthread.h>

#include <tessera/runtime/support/allocator.h>
#include <tessera/runtime/support/block_pool.h>

namespace tessera::detail {
namespace {

/// Null until there is a wrapper.
std::atomic<c10::Allocator*> wrapped = nullptr;
std::atomic<bool> is_keeping = false;

/// Keeps large tensors apart from malloc's small objects. Those would come to lie in the holes that
/// the tensors leave, and the heap would keep growing around them.
class PoolingAllocator final : public c10::Allocator {
 public:
  static PoolingAllocator& get() {
    static auto* const allocator = new PoolingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    constexpr size_t kSmallestPooled = size_t{64} << 10;
    if (void* data = bytes >= kSmallestPooled ? take(bytes) : nullptr) {
      c10::profiledCPUMemoryReporter().New(data, bytes);
      return {data, data, release, c10::kCPU};
    }
    return c10::GetDefaultCPUAllocator()->allocate(bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

 private:
  /// Frees a block of the pool's, or one that came from the default allocator.
  static void release(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    if (!get().give_back(data)) {
      c10::free_cpu(data);
    }
  }

  bool give_back(void* data) {
    const std::scoped_lock lock(mutex_);
    return pool_.give_back(data);
  }

  PoolingAllocator() {
    // The lock is held across fork, or a child could inherit it locked by a thread that it lacks.
    const auto unlock = [] { get().mutex_.unlock(); };
    pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
  }

  void* take(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    return pool_.take(bytes);
  }

  std::mutex mutex_;
  BlockPool pool_;
};

}  // namespace

void keep_freed_memory() {
  if (std::getenv("MALLOC_MMAP_THRESHOLD_") != nullptr) {
    return;
  }
  is_keeping = true;
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
  if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) {
    c10::SetCPUAllocator(&PoolingAllocator::get());
  } else if (wrapped == c10::GetDefaultCPUAllocator()) {
    wrapped = &PoolingAllocator::get();
  }
}

bool keeps_freed_memory() {
  return is_keeping;
}

void wrap_allocator(c10::Allocator& wrapper) {
  if (c10::GetCPUAllocator() != &wrapper) {
    wrapped = c10::GetCPUAllocator();
    c10::SetCPUAllocator(&wrapper, /*priority=*/UINT8_MAX);
  }
}

c10::Allocator& wrapped_allocator() {
  return *wrapped;
}

}  // namespace tessera::detail
