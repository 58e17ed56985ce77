#pragma once

#include <tessera/dtensor/comm/backend.h>

namespace tessera::detail {

/// Memory that a group's ranks share, used in rounds: each fills its own slot, all meet, and then
/// each reads any slot. Rounds alternate between two slots a rank. One meeting a round is enough,
/// since a rank that has reached round n + 1 has finished reading round n.
class ShmChannel {
 public:
  static constexpr int64_t kSlotBytes = int64_t{256} << 10;

  struct Slot {
    Call call;
    /// The length of the rank's longest message, which sets the number of rounds.
    int64_t extent;
    alignas(64) std::array<std::byte, kSlotBytes> data;
  };

  /// Null, on every member, unless all of them can map the same memory.
  static std::unique_ptr<ShmChannel> open(const Membership& members);
  ~ShmChannel();

  /// This rank's slot for the next round.
  Slot& outgoing();
  /// Publishes that slot and waits until all members have published theirs.
  void meet(const Call& call);
  /// A member's slot of the round that `meet` has just ended.
  const Slot& incoming(int64_t member) const;

 private:
  struct Mailbox;

  ShmChannel(Membership members, Mailbox* mailboxes, const std::vector<pid_t>& processes);
  bool has_arrived(int64_t member) const;
  void sleep_until_arrival(int64_t member, const Call& call);

  Membership members_;
  Mailbox* mailboxes_;
  /// A pidfd for each member, which becomes readable when it exits.
  std::vector<int> exits_;
  std::chrono::microseconds spin_time_;
  uint32_t round_ = 0;
};

}  // namespace tessera::detail
