#include <tessera/runtime/support/bounded_cache.h>

#include "support/common.h"

namespace tessera::testing {

TEST_CASE("a cache keeps fewer answers the larger they are") {
  for (const size_t weight : {1, 4, 100}) {
    detail::BoundedCache<std::shared_ptr<int>, 16> cache;
    const auto answer = std::make_shared<int>();
    int64_t most_kept = 0;
    for (uint64_t key = 0; key < 50; ++key) {
      cache.get(
          key, [&] { return std::shared_ptr(answer); },
          [&](const auto& /*answer*/) { return weight; });
      most_kept = std::max(most_kept, answer.use_count() - 1);
    }
    CHECK(most_kept == std::max<size_t>(16 / weight, 1));
  }
}

}  // namespace tessera::testing
