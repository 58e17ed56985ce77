#include <tessera/models/attention.h>
#include <tessera/runtime/support/memory_meter.h>

#include "support/common.h"

namespace tessera::testing {
namespace {

TEST_CASE_RANKS("the largest logits of a long sequence are found without holding them all", 1, 2) {
  constexpr int64_t kLength = 1100;
  const auto query = torch::randn({1, kLength, 4, 4});
  const auto key = torch::randn({1, kLength, 2, 4});
  const auto all = at::einsum("bqhc,bkhc->bhqk", {query, key.repeat_interleave(2, 2)}) / 2;
  const auto padding = torch::arange(kLength).remainder(3).ne(0).unsqueeze(0);
  for (const bool is_padded : {false, true}) {
    const auto mask = models::causal_mask(is_padded ? padding : at::ones_like(padding));
    const auto heads = distribute_tensor(query, line_mesh(world), {Shard(2)});
    detail::MemoryMeter meter;
    const auto found = models::largest_logits(heads, key, is_padded ? mask : at::Tensor());
    CHECK(meter.peak() < static_cast<int64_t>(all.nbytes()) / 2);
    assert_close(found, all.masked_fill(~mask, -INFINITY).amax({0, 2, 3}));
  }
}

}  // namespace
}  // namespace tessera::testing
