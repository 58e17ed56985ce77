// Tells LibTorch that there are GPUs. Work on them ends at once, so streams are only names.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "simulated_gpu/memory.h"
#include "simulated_gpu/simulation.h"

namespace tessera::simulated_gpu {
namespace {

c10::DeviceIndex count_devices() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const std::string_view list = visible != nullptr ? visible : "0,1,2,3,4,5,6,7";
  return static_cast<c10::DeviceIndex>(list.empty() ? 0 : std::ranges::count(list, ',') + 1);
}

/// As with CUDA, each thread starts on the first.
thread_local c10::DeviceIndex current_index = 0;
thread_local c10::StreamId current_stream = 0;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return count_devices(); }
  c10::Device getDevice() const override { return {c10::kCUDA, current_index}; }
  void setDevice(c10::Device device) const override { current_index = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {c10::kCUDA, std::exchange(current_index, device.index())};
  }

  c10::Stream stream_on(c10::Device device, c10::StreamId id) const {
    return c10::Stream(c10::Stream::UNSAFE, device.has_index() ? device : getDevice(), id);
  }
  c10::Stream getStream(c10::Device device) const override {
    return stream_on(device, current_stream);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*is_urgent*/) const override {
    return stream_on(device, 1);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_on(stream.device(), std::exchange(current_stream, stream.id()));
  }
  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  void synchronizeEvent(void* /*event*/) const override {}
  void synchronizeStream(const c10::Stream& /*stream*/) const override {
    note_stall("synchronising a stream");
  }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override {
    note_stall("synchronising a device");
  }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  int getNumGPUs() const override { return count_devices(); }
  c10::DeviceIndex deviceCount() const override { return count_devices(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_index; }
  c10::Device getDeviceFromPtr(void* address) const override { return device_of_address(address); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

}  // namespace

void install_device() {
  static const c10::impl::DeviceGuardImplRegistrar guard(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &device_allocator());
  at::CUDAHooksRegistry()->Register(
      "CUDAHooks", [](at::CUDAHooksArgs /*arguments*/) { return std::make_unique<Hooks>(); });
}

}  // namespace tessera::simulated_gpu
