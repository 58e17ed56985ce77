#include <fstream>

#include <ATen/DeviceAccelerator.h>

#include <tessera/training/report/peak_memory.h>

namespace tessera::detail {

int64_t peak_resident_bytes() {
  // `getrusage` would count the process that started this one, if that was larger.
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  int64_t kibibytes = 0;
  status >> kibibytes;
  return 1024 * kibibytes;
}

int64_t peak_gpu_bytes(c10::Device device) {
  return device.is_cuda() ? at::accelerator::getDeviceStats(device.index()).allocated_bytes[0].peak
                          : 0;
}

}  // namespace tessera::detail
