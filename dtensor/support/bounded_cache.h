#pragma once

#include <cstdint>

#include <c10/util/flat_hash_map.h>

namespace tessera::detail {

/// Answers by the hash of their question, for one thread. When it is full it forgets them all.
template <typename Value, size_t kMostEntries>
class BoundedCache {
 public:
  /// `make` may use the cache too.
  template <typename Make>
  Value get(uint64_t key, Make make) {
    if (const auto found = entries_.find(key); found != entries_.end()) {
      return found->second;
    }
    auto value = make();
    if (entries_.size() >= kMostEntries) {
      entries_.clear();
    }
    return entries_[key] = std::move(value);
  }

 private:
  ska::flat_hash_map<uint64_t, Value> entries_;
};

}  // namespace tessera::detail
