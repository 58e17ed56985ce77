#pragma once

#include <cstdint>

#include <c10/util/flat_hash_map.h>

namespace tessera::detail {

/// For weighing cached layouts: this many runs of indices in their owner maps take about the memory
/// of one ordinary entry.
constexpr size_t kRunsPerEntry = 64;

/// A cache for one thread, keyed by a hash of the arguments. When it is full it is cleared.
///
/// A hit compares only the 64-bit hash, since keeping and comparing the arguments would slow every
/// op. New arguments collide with a stored hash with a chance of `kMostEntries` in 2^64, which is
/// under 1e-15 for the largest cache. Repeated arguments add no risk.
template <typename Value, size_t kMostEntries>
class BoundedCache {
 public:
  /// `make` may use the cache too.
  template <typename Make>
  Value get(uint64_t key, Make make) {
    return get(key, make, [](const Value& /*value*/) { return size_t{1}; });
  }

  /// A large value counts as `weigh(value)` entries.
  template <typename Make, typename Weigh>
  Value get(uint64_t key, Make make, Weigh weigh) {
    if (const auto found = entries_.find(key); found != entries_.end()) {
      return found->second;
    }
    auto value = make();
    const size_t weight = weigh(value);
    if (weight_ + weight > kMostEntries) {
      entries_.clear();
      weight_ = 0;
    }
    weight_ += weight;
    return entries_[key] = std::move(value);
  }

 private:
  ska::flat_hash_map<uint64_t, Value> entries_;
  size_t weight_ = 0;
};

}  // namespace tessera::detail
