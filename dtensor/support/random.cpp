#include <ATen/Context.h>

#include <tessera/dtensor/support/hash.h>
#include <tessera/dtensor/support/random.h>

namespace tessera {

detail::RandomState& detail::random_state() {
  static RandomState state;
  return state;
}

uint64_t detail::next_random_key() {
  auto& state = random_state();
  return mix(mix(mix(0, state.seed), state.stream), std::atomic_ref(state.calls)++);
}

void manual_seed(uint64_t seed) {
  detail::random_state() = {.seed = seed};
  at::manual_seed(seed);
}

RandomStream::RandomStream(std::string_view name, uint64_t index, BatchPart part)
    : scope_(detail::random_state(), {.seed = detail::random_state().seed,
                                      .stream = detail::mix(detail::mix_bytes(1, name), index),
                                      .part = part}) {}

}  // namespace tessera
