#pragma once

#include <c10/core/Allocator.h>

// These replace LibTorch's CPU allocator. They are not in dtensor/torch_hooks/ with the other
// changes to LibTorch, since World and MemoryMeter call them from a lower layer.
namespace tessera::detail {

/// By default glibc returns a step's tensors to the kernel, and the next step faults them in again.
/// This keeps that memory, unless MALLOC_MMAP_THRESHOLD_ is set.
void keep_freed_memory();
/// Whether that has taken effect.
bool keeps_freed_memory();

/// Makes `wrapper` LibTorch's CPU allocator for good.
void wrap_allocator(c10::Allocator& wrapper);
/// The allocator that there would be without the wrapper.
c10::Allocator& wrapped_allocator();

}  // namespace tessera::detail
