#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <unordered_map>

namespace tessera::detail {

/// Large blocks of memory, aligned to 64 bytes. Freed ones merge with their neighbours and are used
/// again, so a repeated step soon stops asking for more. Nothing is ever returned to the system.
/// It is for one thread at a time.
class BlockPool {
 public:
  /// Null if the system has no more.
  void* take(size_t bytes);
  /// False if the block is not from this pool.
  bool give_back(void* block);

 private:
  using Holes = std::map<std::byte*, size_t>;

  void add_hole(std::byte* start, size_t bytes);
  void remove_hole(Holes::iterator hole);

  Holes holes_;
  std::set<std::pair<size_t, std::byte*>> holes_by_size_;
  std::unordered_map<void*, size_t> taken_;
};

}  // namespace tessera::detail
