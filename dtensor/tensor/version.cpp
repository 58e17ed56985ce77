#include <algorithm>
#include <cstring>

#include <tessera/dtensor/tensor/state.h>
#include <tessera/dtensor/tensor/version.h>

namespace tessera::detail {
namespace {

/// LibTorch cannot compare two version counters, but each is one pointer, so their bytes can be.
bool is_same_counter(const c10::VariableVersion& first, const c10::VariableVersion& second) {
  static_assert(sizeof(first) == sizeof(void*));
  // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison,bugprone-raw-memory-call-on-non-trivial-type)
  return std::memcmp(&first, &second, sizeof(first)) == 0;
}

}  // namespace

uint64_t version_of(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return 0;
  }
  // The tensors that `to_local` gives share LibTorch's counter, so their writes show in it.
  auto* state = state_of(tensor);
  return (tensor.is_inference() ? 0 : tensor._version()) +
         (state != nullptr ? state->owner().writes.by_ops() : 0);
}

void WriteCount::watch(const c10::VariableVersion& version) {
  std::erase_if(watched_, [&](const Watched& old) {
    const bool retires = old.version.unique() || is_same_counter(old.version, version);
    retired_ += retires ? old.rise() : 0;
    return retires;
  });
  watched_.push_back({version, version.current_version()});
}

uint64_t WriteCount::total() const {
  uint64_t count = by_ops_ + retired_;
  for (const auto& entry : watched_) {
    count += entry.rise();
  }
  return count;
}

bool WriteCount::may_rise() const {
  return !std::ranges::all_of(watched_, &c10::VariableVersion::unique, &Watched::version);
}

}  // namespace tessera::detail
