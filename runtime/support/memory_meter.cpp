#include <mutex>
#include <unordered_map>

#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>
#include <torch/csrc/autograd/graph_task.h>

#include <tessera/runtime/support/allocator.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/memory_meter.h>

namespace tessera::detail {

/// The allocator that counts. It stays installed after the last meter ends, since oneDNN frees
/// memory through whichever allocator is current.
struct MemoryMeter::Allocator final : c10::Allocator {
  static constexpr size_t kSmallestMapped = 1 << 16;

  struct Block {
    size_t bytes;
    bool is_mapped;
    /// How many meters had been made before it.
    int64_t generation;
  };

  static Allocator& get() {
    static auto* const allocator = new Allocator;
    return *allocator;
  }

  static void release(void* data) {
    auto& self = get();
    const std::scoped_lock lock(self.mutex);
    const auto entry = self.blocks.extract(data);
    if (!entry) {
      wrapped_allocator().raw_deallocate(data);
      return;
    }
    const auto block = entry.mapped();
    for (auto* meter : self.meters) {
      if (block.generation >= meter->generation_) {
        meter->live_ -= static_cast<int64_t>(block.bytes);
        meter->lowest_ = std::min(meter->lowest_, meter->live_);
      }
    }
    if (block.is_mapped) {
      munmap(data, block.bytes);
    } else {
      c10::free_cpu(data);
    }
  }

  c10::DataPtr allocate(size_t bytes) override {
    const std::scoped_lock lock(mutex);
    if (meters.empty() || bytes == 0) {
      return wrapped_allocator().allocate(bytes);
    }
    const bool maps = skips_values && bytes >= kSmallestMapped;
    void* data = maps ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                      : c10::alloc_cpu(bytes);
    TESSERA_CHECK(data != MAP_FAILED, "cannot reserve {} bytes of address space.", bytes);
    if (skips_values && !maps) {
      std::memset(data, 0, bytes);
    }
    blocks[data] = {bytes, maps, generation};
    for (auto* meter : meters) {
      count(meter, bytes);
    }
    return {data, data, release, c10::kCPU};
  }

  static void count(MemoryMeter* meter, size_t bytes) {
    if (!meter->has_seen_backward_ && torch::autograd::get_current_graph_task_id() >= 0) {
      meter->has_seen_backward_ = true;
      meter->growth_ = meter->live_ - meter->lowest_;
    }
    meter->live_ += static_cast<int64_t>(bytes);
    meter->peak_ = std::max(meter->peak_, meter->live_);
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  std::mutex mutex;
  std::unordered_map<void*, Block> blocks;
  std::vector<MemoryMeter*> meters;
  int64_t generation = 0;
};

MemoryMeter::MemoryMeter() {
  auto& allocator = Allocator::get();
  const std::scoped_lock lock(allocator.mutex);
  wrap_allocator(allocator);
  allocator.meters.push_back(this);
  generation_ = ++allocator.generation;
}

MemoryMeter::~MemoryMeter() {
  const std::scoped_lock lock(Allocator::get().mutex);
  std::erase(Allocator::get().meters, this);
}

void MemoryMeter::restart() {
  const std::scoped_lock lock(Allocator::get().mutex);
  peak_ = lowest_ = live_;
  growth_ = 0;
  has_seen_backward_ = false;
}

}  // namespace tessera::detail
