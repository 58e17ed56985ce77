#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include <tessera/runtime/random.h>
#include <tessera/runtime/support/hash.h>

namespace tessera {

using namespace detail;

namespace {

thread_local uint64_t keys_used = 0;

at::CPUGeneratorImpl& default_generator() {
  return *at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
}

bool is_in_stream() {
  const auto& state = random_state();
  return state.stream != 0 && state.generator_seed == default_generator().current_seed();
}

uint64_t key_in_stream(uint64_t call) {
  return mix(mix(mix(0, random_state().seed), random_state().stream), call);
}

uint64_t key_from_generator(bool advances) {
  auto& generator = default_generator();
  const std::scoped_lock lock(generator.mutex_);
  auto engine = generator.engine();
  const uint64_t high = engine();
  const uint64_t key = high << 32 | engine();
  if (advances) {
    generator.set_engine(engine);
  }
  return key;
}

}  // namespace

RandomState& detail::random_state() {
  thread_local RandomState state;
  return state;
}

uint64_t detail::next_random_key() {
  auto& state = random_state();
  if (state.fixed_key) {
    return *state.fixed_key;
  }
  ++keys_used;
  return is_in_stream() ? key_in_stream(state.calls++) : key_from_generator(/*advances=*/true);
}

uint64_t detail::peek_random_key() {
  const auto& state = random_state();
  if (state.fixed_key) {
    return *state.fixed_key;
  }
  return is_in_stream() ? key_in_stream(state.calls) : key_from_generator(/*advances=*/false);
}

uint64_t detail::count_random_keys() {
  return keys_used;
}

void manual_seed(uint64_t seed) {
  random_state() = {};
  at::manual_seed(seed);
}

RandomStream::RandomStream(std::string_view name, uint64_t index, BatchPart part)
    : scope_(random_state(),
             {.seed = is_in_stream() ? random_state().seed : default_generator().current_seed(),
              .stream = mix(mix_bytes(1, name), index),
              .part = part,
              .generator_seed = default_generator().current_seed()}) {}

}  // namespace tessera
