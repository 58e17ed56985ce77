#include <cstdint>

#include <sys/mman.h>

#include <tessera/runtime/support/block_pool.h>

namespace tessera::detail {

void* BlockPool::take(size_t bytes) {
  constexpr size_t kLineBytes = 64;
  constexpr size_t kMappingUnit = size_t{4} << 20;
  if (bytes > PTRDIFF_MAX) {
    return nullptr;
  }
  // Always a little more, so that tensors of a round size do not meet in the same cache sets.
  bytes = (bytes / kLineBytes + 1) * kLineBytes;
  if (holes_by_size_.empty() || holes_by_size_.rbegin()->first < bytes) {
    const size_t more = (bytes / kMappingUnit + 1) * kMappingUnit;
    void* fresh = mmap(nullptr, more, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (fresh == MAP_FAILED) {
      return nullptr;
    }
    // With huge pages there are fewer faults, and fewer addresses to translate, which is slow in a
    // virtual machine. A system that has none refuses the advice, and that does no harm.
    madvise(fresh, more, MADV_HUGEPAGE);
    add_hole(static_cast<std::byte*>(fresh), more);
  }
  const auto [size, start] = *holes_by_size_.lower_bound({bytes, nullptr});
  remove_hole(holes_.find(start));
  // Takes the high end of the hole. Linux puts each new mapping below the last, so what is left at
  // the low end can merge with it.
  if (size > bytes) {
    add_hole(start, size - bytes);
  }
  return taken_.emplace(start + size - bytes, bytes).first->first;
}

bool BlockPool::give_back(void* block) {
  const auto entry = taken_.extract(block);
  if (entry) {
    add_hole(static_cast<std::byte*>(block), entry.mapped());
  }
  return !entry.empty();
}

void BlockPool::add_hole(std::byte* start, size_t bytes) {
  if (const auto above = holes_.find(start + bytes); above != holes_.end()) {
    bytes += above->second;
    remove_hole(above);
  }
  if (auto below = holes_.lower_bound(start); below != holes_.begin()) {
    if (--below; below->first + below->second == start) {
      start = below->first;
      bytes += below->second;
      remove_hole(below);
    }
  }
  holes_.emplace(start, bytes);
  holes_by_size_.emplace(bytes, start);
}

void BlockPool::remove_hole(Holes::iterator hole) {
  holes_by_size_.erase({hole->second, hole->first});
  holes_.erase(hole);
}

}  // namespace tessera::detail
