#pragma once

// Gives a LibTorch without CUDA eight pretended GPUs, when TESSERA_TEST_SIMULATES_GPUS is set, so
// that Tessera's CUDA path runs unchanged. CPU kernels compute the values, under CUDA's limits:
//
// - The host cannot read device memory, and an op cannot mix devices.
// - Backward runs on a thread for the device, unless the caller has turned that off.
// - There are fewer GPUs if CUDA_VISIBLE_DEVICES lists fewer, and NCCL refuses two ranks on one.
// - Attention and RMS norm go through the ops that only CUDA has. Those, and the fused Adam, make
//   CUDA's demands on strides and alignment.
// - A collective's results appear only when it is waited for, and its inputs must last until then.
// - One thread must launch all of NCCL's work. Sends and receives must be grouped, and a group
//   holds up its rank until the peers have launched theirs, so ranks that differ in order fail.
// - Tessera's own kernels run as their host twins, which share all their arithmetic and indexing.
// - Whatever would make the host wait can be made an error.
//
// It says nothing about LibTorch's CUDA kernels, races, NCCL itself, or speed.

#include <ATen/core/Tensor.h>

namespace tessera::simulated_gpu {

void forbid_stalls(bool forbids);

/// How many ops the process has given its GPU. Views and allocations are none.
int64_t count_device_ops();

// The rest is shared by the simulation's own files.

/// Throws if stalls are forbidden.
void note_stall(std::string_view cause);

/// Counts as one op, together with all that this thread runs while it lives.
class DeviceOp {
 public:
  DeviceOp();
  ~DeviceOp();
  DeviceOp(const DeviceOp&) = delete;
  DeviceOp& operator=(const DeviceOp&) = delete;
};

void install_own_kernels();
void install_device();
void install_kernels();
void install_cuda_kernels();
void install_batched_copies();
void install_collectives();

}  // namespace tessera::simulated_gpu
