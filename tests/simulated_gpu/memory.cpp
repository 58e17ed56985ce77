#include "simulated_gpu/memory.h"

#include <map>
#include <mutex>

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace tessera::simulated_gpu {
namespace {

/// The bits from here up hold the device's index plus one.
constexpr int kTagShift = 52;

void* with_tag(const void* address, uintptr_t tag) {
  const auto bare = reinterpret_cast<uintptr_t>(address) & ((uintptr_t{1} << kTagShift) - 1);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return address == nullptr ? nullptr : reinterpret_cast<void*>(bare | tag << kTagShift);
}

struct DeviceBlock {
  DeviceBlock(c10::DataPtr memory, size_t bytes)
      : memory(std::move(memory)), bytes(static_cast<int64_t>(bytes)) {
    const int64_t now = held += this->bytes;
    peak = std::max<int64_t>(peak, now);
  }
  ~DeviceBlock() { held -= bytes; }

  c10::DataPtr memory;
  int64_t bytes;
  static inline std::atomic<int64_t> held = 0;
  static inline std::atomic<int64_t> peak = 0;
};

c10::DataPtr on_device(c10::DataPtr memory, size_t bytes, c10::Device device) {
  void* address = with_tag(memory.get(), device.index() + 1);
  return {address, new DeviceBlock(std::move(memory), bytes),
          [](void* block) { delete static_cast<DeviceBlock*>(block); }, device};
}

struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    return on_device(c10::GetDefaultCPUAllocator()->allocate(bytes), bytes,
                     c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice());
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(with_tag(target, 0), with_tag(source, 0), bytes);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*index*/) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = DeviceBlock::held;
    stats.allocated_bytes[0].peak = DeviceBlock::peak;
    return stats;
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& /*memory*/, c10::Stream /*stream*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
  void resetPeakStats(c10::DeviceIndex /*index*/) override {}
};

struct PinnedMemory final : c10::Allocator {
  static PinnedMemory& get() {
    static auto* const memory = new PinnedMemory;
    return *memory;
  }

  c10::DataPtr allocate(size_t bytes) override {
    auto block = c10::GetDefaultCPUAllocator()->allocate(std::max<size_t>(bytes, 1));
    void* address = block.get();
    const std::scoped_lock lock(mutex);
    blocks[address] = std::move(block);
    const auto release = [](void* start) {
      const std::scoped_lock releasing(get().mutex);
      get().blocks.erase(start);
    };
    return {address, address, release, c10::kCPU};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  std::mutex mutex;
  std::map<const void*, c10::DataPtr> blocks;
};

void take_shape(const at::Tensor& tensor, const at::Tensor& model) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                      model.storage_offset());
}

at::Tensor alias_on(c10::Storage storage, c10::DispatchKey key, const at::Tensor& model) {
  const auto keys = c10::DispatchKeySet(key) |
                    (model.key_set() & c10::DispatchKeySet(c10::DispatchKey::ZeroTensor));
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  take_shape(alias, model);
  alias._set_conj(model.is_conj());
  alias._set_neg(model.is_neg());
  return alias;
}

}  // namespace

c10::DeviceAllocator& device_allocator() {
  static auto* const memory = new DeviceMemory;
  return *memory;
}

c10::Allocator& pinned_allocator() {
  return PinnedMemory::get();
}

bool is_pinned(const void* address) {
  const std::scoped_lock lock(PinnedMemory::get().mutex);
  return PinnedMemory::get().blocks.contains(address);
}

c10::Device device_of_address(const void* address) {
  const auto tag = reinterpret_cast<uintptr_t>(address) >> kTagShift;
  return tag == 0 ? c10::kCPU : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(tag - 1));
}

c10::Storage Loan::to_host(const c10::Storage& storage) {
  if (storage.device().is_cpu()) {
    return storage;
  }
  for (const auto& [original, lent] : storages_) {
    if (original.is_alias_of(storage)) {
      return lent;
    }
  }
  const c10::Storage lent(c10::Storage::use_byte_size_t(), storage.nbytes(),
                          {with_tag(storage.data(), 0), c10::kCPU}, c10::GetDefaultCPUAllocator(),
                          storage.resizable());
  return storages_.emplace_back(storage, lent).second;
}

at::Tensor Loan::to_host(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) {
    return tensor;
  }
  for (const auto& [original, lent] : tensors_) {
    if (original.is_same(tensor)) {
      return lent;
    }
  }
  const auto lent = alias_on(to_host(tensor.storage()), c10::DispatchKey::CPU, tensor);
  return tensors_.emplace_back(tensor, lent).second;
}

c10::Storage Loan::to_device(const c10::Storage& storage) {
  auto found = std::ranges::find_if(
      storages_, [&](const auto& entry) { return entry.second.is_alias_of(storage); });
  if (found == storages_.end()) {
    storages_.emplace_back(c10::Storage(c10::Storage::use_byte_size_t(), 0, {nullptr, device_},
                                        &device_allocator(), /*resizable=*/true),
                           storage);
    found = storages_.end() - 1;
  }
  // Memory that the host owns is new, and passes to the device.
  if (storage.data_ptr().get_context() != nullptr) {
    auto memory = storage.set_data_ptr({storage.mutable_data(), c10::kCPU});
    found->first.set_data_ptr_noswap(on_device(std::move(memory), storage.nbytes(), device_));
    found->first.set_nbytes(storage.nbytes());
  }
  return found->first;
}

at::Tensor Loan::to_device(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return tensor;
  }
  const auto storage = to_device(tensor.storage());
  for (const auto& [original, lent] : tensors_) {
    if (lent.is_same(tensor)) {
      if (!original.storage().is_alias_of(storage)) {
        original.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      }
      if (original.sizes() != lent.sizes() || original.strides() != lent.strides() ||
          original.storage_offset() != lent.storage_offset()) {
        take_shape(original, lent);
      }
      return original;
    }
  }
  return alias_on(storage, c10::DispatchKey::CUDA, tensor);
}

}  // namespace tessera::simulated_gpu
