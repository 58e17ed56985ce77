#pragma once

#include <atomic>

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

namespace tessera::testing {

/// Counts the bytes of CPU tensors. Make the first one before the tensors that are to be counted.
class LiveBytes {
 public:
  LiveBytes() {
    static auto* const allocator = new Counter;
    c10::SetCPUAllocator(allocator, /*priority=*/UINT8_MAX);
    highest = start_;
  }

  /// Both are counted from construction.
  int64_t now() const { return live - start_; }
  int64_t peak() const { return highest - start_; }

 private:
  /// A block starts with its size, since oneDNN frees memory by its address alone.
  struct Counter final : c10::Allocator {
    static constexpr size_t kHeader = 64;

    static void release(void* data) {
      void* block = static_cast<char*>(data) - kHeader;
      live -= *static_cast<int64_t*>(block);
      c10::free_cpu(block);
    }

    c10::DataPtr allocate(size_t bytes) override {
      void* block = c10::alloc_cpu(bytes + kHeader);
      live += *static_cast<int64_t*>(block) = static_cast<int64_t>(bytes);
      highest = std::max(highest.load(), live.load());
      void* data = static_cast<char*>(block) + kHeader;
      return {data, data, release, c10::kCPU};
    }

    c10::DeleterFnPtr raw_deleter() const override { return release; }

    void copy_data(void* target, const void* source, size_t bytes) const override {
      default_copy_data(target, source, bytes);
    }
  };

  static inline std::atomic<int64_t> live = 0;
  static inline std::atomic<int64_t> highest = 0;
  int64_t start_ = live;
};

}  // namespace tessera::testing
