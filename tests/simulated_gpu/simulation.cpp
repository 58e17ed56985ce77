#include "simulated_gpu/simulation.h"

#include <atomic>

namespace tessera::simulated_gpu {
namespace {

std::atomic<bool> stalls_are_forbidden = false;

// Before `main`, since LibTorch looks for GPUs only once.
[[maybe_unused]] const bool kIsInstalled = [] {
  if (std::getenv("TESSERA_TEST_SIMULATES_GPUS") == nullptr) {
    return false;
  }
  install_device();
  install_cuda_kernels();
  install_batched_copies();
  install_kernels();
  install_own_kernels();
  install_collectives();
  return true;
}();

}  // namespace

void forbid_stalls(bool forbids) {
  stalls_are_forbidden = forbids;
}

void note_stall(std::string_view cause) {
  TORCH_CHECK(!stalls_are_forbidden, cause, " makes the host wait for the GPU.");
}

}  // namespace tessera::simulated_gpu
