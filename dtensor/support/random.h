#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/dtensor/support/scoped_value.h>

namespace tessera {

/// Seeds random ops on distributed tensors, and LibTorch's generators too. Give every rank the same
/// seed: values depend on the seed, the call and the global element, and never on the rank.
void manual_seed(uint64_t seed);

/// Where a micro-batch lies in the whole batch of its step.
struct BatchPart {
  int64_t first_sample = 0;
  /// Zero when the batch is not split.
  int64_t samples = 0;
};

namespace detail {

struct RandomState {
  uint64_t seed = 0;
  uint64_t stream = 0;
  uint64_t calls = 0;
  BatchPart part;
};

RandomState& random_state();

/// The key of the next random op.
uint64_t next_random_key();

}  // namespace detail

/// While it lives, random ops on distributed tensors draw from a stream that depends only on the
/// seed, `name` and `index`, whatever ran before. With a `part`, a tensor whose leading factor is
/// the micro-batch gets the values that those samples have in the whole batch.
class RandomStream {
 public:
  explicit RandomStream(std::string_view name, uint64_t index = 0, BatchPart part = {});

 private:
  detail::ScopedValue<detail::RandomState> scope_;
};

}  // namespace tessera
