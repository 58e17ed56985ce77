#pragma once

#include <c10/core/Device.h>

// The most memory that this process has held so far.
namespace tessera::detail {

int64_t peak_resident_bytes();
/// Zero unless `device` is a GPU.
int64_t peak_gpu_bytes(c10::Device device);

}  // namespace tessera::detail
