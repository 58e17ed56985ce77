#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include <tessera/runtime/support/scoped_value.h>

namespace tessera {

/// `torch::manual_seed`, which also ends this thread's RandomStream. Random ops on distributed
/// tensors follow LibTorch's default CPU generator, so every rank must give it the same seed.
void manual_seed(uint64_t seed);

/// Where a micro-batch lies in the whole batch of its step.
struct BatchPart {
  int64_t first_sample = 0;
  /// Zero when the batch is not split.
  int64_t samples = 0;
};

namespace detail {

/// A thread's innermost RandomStream.
struct RandomState {
  /// The default generator's seed when the outermost stream began.
  uint64_t seed = 0;
  /// Zero outside any stream, where keys are drawn from the default generator.
  uint64_t stream = 0;
  uint64_t calls = 0;
  BatchPart part;
  /// The seed that the default generator had in this stream. A program that sets another one wants
  /// the values of that seed, and so leaves the stream.
  uint64_t generator_seed = 0;
  /// Whether `part` is given for an unsplit batch too, as it is for the segments of a model.
  bool always_has_part = false;
  /// While a deferred op finally runs, the key that it was given when it was called.
  std::optional<uint64_t> fixed_key;
};

RandomState& random_state();

/// The key of the next random op on a distributed tensor.
uint64_t next_random_key();
/// The same, but it is not used up.
uint64_t peek_random_key();
/// How many keys this thread has used up.
uint64_t count_random_keys();

}  // namespace detail

/// While it lives, this thread's random ops on distributed tensors draw from a stream that depends
/// only on the seed, `name` and `index`, whatever ran before. With a `part`, a tensor whose leading
/// factor is the micro-batch gets the values that those samples have in the whole batch.
class RandomStream {
 public:
  explicit RandomStream(std::string_view name, uint64_t index = 0, BatchPart part = {});

 private:
  detail::ScopedValue<detail::RandomState> scope_;
};

}  // namespace tessera
