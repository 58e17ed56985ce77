#include <torch/csrc/autograd/graph_task.h>

#include <tessera/dtensor/dispatch/decision.h>
#include <tessera/dtensor/tensor/state.h>
#include <tessera/runtime/support/bounded_cache.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/memory_meter.h>
#include <tessera/runtime/support/narrow_sums.h>

namespace tessera::detail {
namespace {

constexpr size_t kMostCachedDecisions = 16384;

/// Hashes all that a decision depends on.
uint64_t mix_argument(uint64_t key, const c10::IValue& value, bool reads_numbers) {
  if (value.isTensor()) {
    const auto& tensor = value.toTensor();
    if (!tensor.defined()) {
      return mix(key, 1);
    }
    key = mix(key, static_cast<uint64_t>(tensor.scalar_type()) << 8 |
                       static_cast<uint64_t>(tensor.device().type()));
    if (const auto* state = state_of(tensor)) {
      return mix(key, state->spec->hash);
    }
    return mix_all(mix_all(key, tensor.sizes()), tensor.strides());
  }
  if (value.isInt() || value.isBool()) {
    return mix(key, value.isInt() ? value.toInt() : static_cast<int64_t>(value.toBool()));
  }
  if (value.isList()) {
    for (const auto& item : value.toListRef()) {
      key = mix_argument(key, item, reads_numbers);
    }
    return mix(key, value.toListRef().size());
  }
  if (value.isDouble()) {
    // Zero and infinity decide whether a product or a quotient is linear.
    const double number = value.toDouble();
    const bool matters = reads_numbers || number == 0 || !std::isfinite(number);
    return matters ? mix(key + 1, std::bit_cast<uint64_t>(number)) : mix(~key, 2);
  }
  if (value.isComplexDouble()) {
    const auto number = value.toComplexDouble();
    return mix_argument(mix_argument(key, number.real(), reads_numbers), number.imag(),
                        reads_numbers);
  }
  if (value.isString()) {
    return mix_bytes(key, value.toStringView());
  }
  if (value.isDevice()) {
    return mix(key, std::hash<c10::Device>()(value.toDevice()));
  }
  // None, or a value of another type. `~key` keeps its hash apart from that of an integer.
  return mix(~key, value.isNone() ? 0 : 1);
}

size_t weigh(const std::shared_ptr<Decision>& decision) {
  size_t runs = 0;
  for (const auto& layout : decision->layouts) {
    runs += layout.count_runs();
  }
  return 1 + (decision->inputs.size() + decision->outputs.size()) / 8 + runs / kRunsPerEntry;
}

}  // namespace

std::shared_ptr<Decision> cached_decision(const OpEntry& entry, Stack& stack) {
  thread_local BoundedCache<std::shared_ptr<Decision>, kMostCachedDecisions> cache;
  const bool is_in_backward = torch::autograd::get_current_graph_task_id() != -1;
  // The kernel table answers differently in a dry run.
  const uint64_t flags = (is_in_backward ? 1 : 0) | (skips_values ? 2 : 0);
  uint64_t key = mix(entry.id, 4 * static_cast<uint64_t>(narrow_sum_dtype) + flags);
  for (const auto& value : stack) {
    key = mix_argument(key, value, entry.reads_numbers);
  }
  return cache.get(key, [&] { return decide(entry, stack); }, weigh);
}

}  // namespace tessera::detail
