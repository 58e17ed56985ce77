#include "mixed_collectives.h"

#include <numeric>
#include <random>
#include <thread>

#include <ATen/ops/empty.h>

#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>

namespace tessera::testing {
namespace {

using detail::Message;

/// One collective, which every member derives from its number alone.
struct Draw {
  Draw(int64_t number, int64_t members)
      : seed(detail::mix(1, number)),
        kind(static_cast<Collective>(seed % 4)),
        members(members),
        // Now and then, long enough for several rounds.
        longest((seed >> 8) % 2000 == 0 ? 600000 : int64_t{1} << ((seed >> 24) % 12)) {}

  bool reduces() const {
    return kind == Collective::AllReduce || kind == Collective::ReduceScatter;
  }
  bool scatters() const {
    return kind == Collective::AllToAll || kind == Collective::ReduceScatter;
  }

  int64_t length(int64_t from, int64_t to) const {
    const auto hash = detail::mix(detail::mix(seed, reduces() ? 0 : from), scatters() ? to : 0);
    return static_cast<int64_t>(hash % (longest + 1));
  }

  /// Element i of what `from` sends `to` is this plus i.
  int32_t first(int64_t from, int64_t to) const {
    return static_cast<int32_t>(detail::mix(detail::mix(seed, from), scatters() ? to : 0) >> 44);
  }

  Message sent(int64_t from, int64_t to) const {
    const int64_t count = length(from, to);
    auto tensor = at::empty({count}, at::kInt);
    std::iota(tensor.data_ptr<int32_t>(), tensor.data_ptr<int32_t>() + count, first(from, to));
    return {std::move(tensor)};
  }

  /// The index of the first wrong element of what `to` got from `from`, or -1.
  int64_t find_fault(const at::Tensor& received, int64_t from, int64_t to) const {
    int64_t start = reduces() ? 0 : first(from, to);
    for (int64_t member = 0; member < members && reduces(); ++member) {
      start += first(member, to);
    }
    const int64_t step = reduces() ? members : 1;
    const auto* values = received.data_ptr<int32_t>();
    for (int64_t index = 0, count = received.numel(); index < count; ++index) {
      if (values[index] != start + step * index) {
        return index;
      }
    }
    return -1;
  }

  uint64_t seed;
  Collective kind;
  int64_t members;
  int64_t longest;
};

detail::Completion start_draw(detail::Backend& backend, const Draw& draw,
                              const std::vector<Message>& inputs,
                              const std::vector<Message>& outputs) {
  const detail::Call call{.kind = draw.kind, .dtype = at::kInt, .tag = draw.seed};
  switch (draw.kind) {
    case Collective::AllReduce:
      return backend.all_reduce(call, inputs[0], outputs[0]);
    case Collective::AllGather:
      return backend.all_gather(call, inputs[0], outputs);
    case Collective::ReduceScatter:
      return backend.reduce_scatter(call, inputs, outputs[0]);
    default:
      return backend.all_to_all(call, inputs, outputs);
  }
}

}  // namespace

void run_mixed_collectives(detail::Backend& backend, int64_t self, int64_t members, int64_t count) {
  std::minstd_rand delays(self + 1);
  for (int64_t number = 0; number < count; ++number) {
    const Draw draw(number, members);
    std::vector<Message> inputs;
    std::vector<Message> outputs;
    for (int64_t to = 0; to < (draw.scatters() ? members : 1); ++to) {
      inputs.push_back(draw.sent(self, to));
    }
    for (int64_t from = 0; from < (draw.reduces() ? 1 : members); ++from) {
      outputs.push_back({at::empty({draw.length(from, self)}, at::kInt)});
    }
    // Short delays end while the others spin or sleep, and the long one after they report a wait.
    if (const auto roll = delays() % 50000; roll < 100) {
      std::this_thread::sleep_for(std::chrono::microseconds(roll == 0 ? 90000 : roll * 10));
    }
    if (const auto finish = start_draw(backend, draw, inputs, outputs)) {
      finish();
    }
    for (int64_t from = 0; from < std::ssize(outputs); ++from) {
      const int64_t fault = draw.find_fault(outputs[from][0], from, self);
      TESSERA_CHECK(fault < 0, "collective {} ({}) has a wrong value at {} of part {}.", number,
                    to_string(draw.kind), fault, from);
    }
  }
}

}  // namespace tessera::testing
