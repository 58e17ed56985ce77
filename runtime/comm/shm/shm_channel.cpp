#include <atomic>
#include <thread>

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <tessera/runtime/comm/shm/shm_channel.h>
#include <tessera/runtime/job/activity.h>

namespace tessera::detail {

using namespace std::chrono_literals;

struct ShmChannel::MemberArea {
  /// The number of rounds that the owner has published. Waiters sleep on it as a futex.
  alignas(64) std::atomic<uint32_t> rounds;
  std::atomic<uint32_t> sleepers;
  std::array<Slot, 2> slots;
  alignas(64) std::array<std::byte, kSlotBytes> lanes;
};

namespace {

using Clock = std::chrono::steady_clock;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace

size_t ShmChannel::bytes_for(size_t members) {
  return sizeof(MemberArea) * members;
}

ShmChannel::ShmChannel(Membership members, std::shared_ptr<void> memory,
                       std::chrono::microseconds spin_time)
    : members_(std::move(members)),
      memory_(std::move(memory)),
      areas_(static_cast<MemberArea*>(memory_.get())),
      lane_bytes_(kSlotBytes / std::ssize(members_.ranks) / 64 * 64),
      spin_time_(members_.is_link ? 0us : spin_time) {}

ShmChannel::Slot& ShmChannel::outgoing() {
  if (error_) {
    std::rethrow_exception(error_);
  }
  return areas_[members_.index].slots[(round_ + 1) % 2];
}

const ShmChannel::Slot& ShmChannel::incoming(int64_t member) const {
  return areas_[member].slots[round_ % 2];
}

std::byte* ShmChannel::lane(int64_t member) const {
  const int64_t self = members_.index;
  const auto [home, place] = round_ % 2 == 0 ? std::pair(self, member) : std::pair(member, self);
  return areas_[home].lanes.data() + place * lane_bytes_;
}

bool ShmChannel::has_arrived(int64_t member) const {
  return areas_[member].rounds.load() != round_ - 1;
}

void ShmChannel::meet(const Call& call) {
  auto& own = areas_[members_.index];
  own.rounds.store(++round_);
  if (own.sleepers.load() > 0) {
    syscall(SYS_futex, &own.rounds, FUTEX_WAKE, INT32_MAX, nullptr, nullptr, 0);
  }
  for (int64_t member = 0; member < std::ssize(members_.ranks); ++member) {
    if (has_arrived(member)) {
      continue;
    }
    spin(member);
    if (!doze(member)) {
      wait_for_stragglers(call);
    }
  }
}

void ShmChannel::spin(int64_t member) const {
  // After this long the spin yields the core, since the awaited member may need it.
  constexpr auto kKeepsCoreFor = 500us;
  const auto start = Clock::now();
  for (auto now = start; !has_arrived(member) && now < start + spin_time_; now = Clock::now()) {
    now < start + kKeepsCoreFor ? relax() : std::this_thread::yield();
  }
}

bool ShmChannel::doze(int64_t member) const {
  constexpr timespec kTick{.tv_sec = 0, .tv_nsec = std::chrono::nanoseconds(kWaitTick).count()};
  auto& area = areas_[member];
  // A wake-up meant for the round before may come late, and is no reason to report a wait.
  for (long result = 0; result == 0 && !has_arrived(member);) {
    area.sleepers.fetch_add(1);
    result = syscall(SYS_futex, &area.rounds, FUTEX_WAIT, round_ - 1, &kTick, nullptr, 0);
    area.sleepers.fetch_sub(1);
  }
  return has_arrived(member);
}

void ShmChannel::wait_for_stragglers(const Call& call) {
  Wait wait({.what = "in " + describe(call), .is_exact = true}, members_.timeout);
  while (true) {
    Ranks missing;
    int64_t last = 0;
    for (int64_t member = 0; member < std::ssize(members_.ranks); ++member) {
      if (!has_arrived(member)) {
        missing.push_back(members_.ranks[member]);
        last = member;
      }
    }
    if (missing.empty()) {
      return;
    }
    try {
      wait.check(std::move(missing));
    } catch (const std::exception&) {
      error_ = std::current_exception();
      throw;
    }
    doze(last);
  }
}

}  // namespace tessera::detail
