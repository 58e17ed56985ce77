#pragma once

#include <tessera/runtime/comm/shm/shm_channel.h>
#include <tessera/runtime/support/region.h>

namespace tessera::detail {

/// Memory that all members of a group map, for results that are the same on all of them. A part is
/// used again only when every member has freed it.
class CommonMemory {
 public:
  /// What one member still holds, as the others get it through the channel.
  struct Usage {
    /// False if the member does not keep freed memory, or holds too many parts to list.
    bool takes_more;
    size_t count;
    std::array<Interval, 16> held;
  };

  Usage usage() const;
  /// The same bytes on every member, or an undefined tensor on every member. All must call it, with
  /// all their usages.
  at::Tensor take(int64_t bytes, std::span<const Usage> usages, const Membership& members);

 private:
  struct Segment;

  /// The largest so far. An earlier one ends with the last tensor in it.
  std::shared_ptr<Segment> segment_;
  int64_t segments_made_ = 0;
  bool has_failed_ = false;
};

}  // namespace tessera::detail
