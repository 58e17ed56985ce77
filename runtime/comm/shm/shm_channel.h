#pragma once

#include <tessera/runtime/comm/backend.h>

namespace tessera::detail {

/// Memory that a group's ranks share, used in rounds: each fills its own slot, all pass a barrier
/// (`meet`), and then each reads any slot. Each rank has two slots and alternates between them. One
/// barrier a round is enough, since a rank that has reached round n + 1 has finished reading round
/// n.
///
/// Data for a single reader goes in a lane. Each pair of ranks has two lanes, and swaps them at
/// every barrier. So a rank writes where it has just read, in lines that its core's cache already
/// holds.
class ShmChannel {
 public:
  static constexpr int64_t kSlotBytes = int64_t{256} << 10;

  struct Slot {
    Call call;
    /// The length of the rank's longest message, which sets the number of rounds.
    int64_t extent;
    alignas(64) std::array<std::byte, kSlotBytes> data;
  };

  static size_t bytes_for(size_t members);
  /// `memory` starts as `bytes_for` zeros. A waiting rank spins for `spin_time`, and then sleeps.
  ShmChannel(Membership members, std::shared_ptr<void> memory, std::chrono::microseconds spin_time);

  const Membership& members() const { return members_; }
  /// This rank's slot for the next round.
  Slot& outgoing();
  /// The barrier: publishes this rank's slot, and waits until all members have published theirs.
  void meet(const Call& call);
  /// A member's slot of the round that `meet` has just ended.
  const Slot& incoming(int64_t member) const;
  /// The buffer that holds what `member` has just sent this rank. This rank then overwrites it with
  /// what it sends `member` next.
  std::byte* lane(int64_t member) const;
  int64_t lane_bytes() const { return lane_bytes_; }

 private:
  struct MemberArea;

  bool has_arrived(int64_t member) const;
  void spin(int64_t member) const;
  /// Sleeps for a tick at most, and says whether the member has arrived.
  bool doze(int64_t member) const;
  void wait_for_stragglers(const Call& call);

  Membership members_;
  std::shared_ptr<void> memory_;
  MemberArea* areas_;
  int64_t lane_bytes_;
  std::chrono::microseconds spin_time_;
  uint32_t round_ = 0;
  /// Why a round was abandoned. Others may still be reading, so no slot is safe to write after it.
  std::exception_ptr error_;
};

/// New zeros that all members map. Null on every member if any cannot, and then `obstacle` says
/// why. Each call of a group needs a `purpose` of its own.
std::shared_ptr<void> map_on_all(const Membership& members, std::string_view purpose, size_t bytes,
                                 std::string& obstacle);

std::unique_ptr<Backend> make_shm_backend(ShmChannel channel);

}  // namespace tessera::detail
