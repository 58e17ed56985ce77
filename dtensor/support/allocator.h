#pragma once

namespace tessera::detail {

/// Has glibc keep freed memory, since each step would otherwise fault its tensors in again, and
/// asks for huge pages, which spare the TLB. It does nothing if MALLOC_MMAP_THRESHOLD_ is set.
void tune_host_memory();

}  // namespace tessera::detail
