#include <algorithm>
#include <cstring>

#include <tessera/dtensor/tensor/local_writes.h>

namespace tessera::detail {
namespace {

/// LibTorch cannot compare two version counters, but each is one pointer, so their bytes can be.
bool is_same_counter(const c10::VariableVersion& first, const c10::VariableVersion& second) {
  static_assert(sizeof(first) == sizeof(void*));
  // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison,bugprone-raw-memory-call-on-non-trivial-type)
  return std::memcmp(&first, &second, sizeof(first)) == 0;
}

}  // namespace

void LocalWrites::watch(const c10::VariableVersion& version) {
  std::erase_if(watched_, [&](const Watched& old) {
    const bool retires = old.version.unique() || is_same_counter(old.version, version);
    retired_ += retires ? old.rise() : 0;
    return retires;
  });
  watched_.push_back({version, version.current_version()});
}

uint64_t LocalWrites::count() const {
  uint64_t total = retired_;
  for (const auto& entry : watched_) {
    total += entry.rise();
  }
  return total;
}

bool LocalWrites::may_rise() const {
  return !std::ranges::all_of(watched_, &c10::VariableVersion::unique, &Watched::version);
}

}  // namespace tessera::detail
