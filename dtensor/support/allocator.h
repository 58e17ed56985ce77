#pragma once

namespace tessera::detail {

/// By default glibc returns a step's tensors to the kernel, and the next step faults them in again.
/// This keeps that memory, unless MALLOC_MMAP_THRESHOLD_ is set.
void keep_freed_memory();

/// Frees memory from LibTorch's default CPU allocator, or from the one that the above installs.
void free_cpu_memory(void* data);

}  // namespace tessera::detail
