#include <ATen/ATen.h>

#include <tessera/runtime/comm/shm/common_memory.h>
#include <tessera/runtime/support/allocator.h>

namespace tessera::detail {

struct CommonMemory::Segment {
  std::shared_ptr<void> memory;
  int64_t bytes = 0;
  /// Any thread may free a tensor.
  c10::Synchronized<std::vector<Interval>> held;
};

CommonMemory::Usage CommonMemory::usage() const {
  Usage own{};
  const auto held = segment_ ? segment_->held.withLock([](const auto& parts) { return parts; })
                             : std::vector<Interval>();
  own.takes_more = keeps_freed_memory() && !has_failed_ && held.size() <= own.held.size();
  own.count = own.takes_more ? held.size() : 0;
  std::copy_n(held.begin(), own.count, own.held.begin());
  return own;
}

at::Tensor CommonMemory::take(int64_t bytes, std::span<const Usage> usages,
                              const Membership& members) {
  if (!std::ranges::all_of(usages, &Usage::takes_more)) {
    return {};
  }
  std::vector<Interval> held;
  for (const auto& usage : usages) {
    std::copy_n(usage.held.begin(), usage.count, std::back_inserter(held));
  }
  std::ranges::sort(held, {}, &Interval::begin);
  Interval part{0, bytes};
  for (const auto& other : held) {
    if (other.begin < part.end && other.end > part.begin) {
      part = {other.end, other.end + bytes};
    }
  }
  if (!segment_ || part.end > segment_->bytes) {
    std::string obstacle;
    auto memory =
        map_on_all(members, fmt::format("common-{}", segments_made_++), part.end, obstacle);
    has_failed_ = memory == nullptr;
    if (has_failed_) {
      return {};
    }
    segment_ = std::make_shared<Segment>();
    segment_->memory = std::move(memory);
    segment_->bytes = part.end;
    part = {0, bytes};
  }
  segment_->held.withLock([&](auto& parts) { parts.push_back(part); });
  const auto release = [segment = segment_, part](void* /*data*/) {
    segment->held.withLock([&](auto& parts) { std::erase(parts, part); });
  };
  return at::from_blob(static_cast<std::byte*>(segment_->memory.get()) + part.begin, {bytes},
                       release, at::kByte);
}

}  // namespace tessera::detail
