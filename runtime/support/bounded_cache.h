#pragma once

#include <cstdint>

#include <c10/util/flat_hash_map.h>

namespace tessera::detail {

/// So many runs of a cut take about the memory of an ordinary entry.
constexpr size_t kRunsPerEntry = 64;

/// Answers by the hash of their question, for one thread. When it is full it forgets them all.
///
/// A hit compares only the 64-bit hash, since keeping and comparing each question would slow every
/// op. A new question meets a stored hash with a chance of `kMostEntries` in 2^64, which is under
/// 1e-15 for the largest cache. A question that is asked again adds no risk.
template <typename Value, size_t kMostEntries>
class BoundedCache {
 public:
  /// `make` may use the cache too.
  template <typename Make>
  Value get(uint64_t key, Make make) {
    return get(key, make, [](const Value& /*value*/) { return size_t{1}; });
  }

  /// A large answer counts as `weigh(answer)` entries.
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
