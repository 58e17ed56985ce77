#pragma once

#include <algorithm>

#include <tessera/runtime/kernels/cpu/lanes.h>
#include <tessera/runtime/support/parallel.h>

namespace tessera::detail {

/// Calls `visit(set, first, count)` for each vector of an array, on LibTorch's threads. The last
/// one takes the same instructions as the others, so a value gets the same bits wherever a shard
/// begins.
template <typename Visit>
void for_each_vector_of(int64_t elements, const Visit& visit) {
  constexpr int64_t kElementsPerTask = 1 << 14;
  for_each_task(round_up(elements, kElementsPerTask) / kElementsPerTask, [&](int64_t task) {
    vectorised([&]<typename Set>(Set set) TESSERA_INLINED {
      // A copy, or the compiler would have to reload its pointers after each store.
      const auto own = visit;
      const int64_t end = std::min((task + 1) * kElementsPerTask, elements);
      int64_t first = task * kElementsPerTask;
      for (; first + kLanes<Set> <= end; first += kLanes<Set>) {
        own(set, first, kLanes<Set>);
      }
      if (first < end) {
        own(set, first, end - first);
      }
    });
  });
}

}  // namespace tessera::detail
