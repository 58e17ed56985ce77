#include <atomic>
#include <random>
#include <sstream>

#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <tessera/dtensor/comm/shm_channel.h>
#include <tessera/dtensor/support/error.h>

namespace tessera::detail {

struct ShmChannel::Mailbox {
  /// The number of rounds that the owner has published. Waiters sleep on it as a futex.
  alignas(64) std::atomic<uint32_t> rounds;
  std::atomic<uint32_t> sleepers;
  /// In the first mailbox, proves that the memory is the one that its creator announced.
  uint64_t token;
  std::array<Slot, 2> slots;
};

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

/// Spinning wins while each rank has a core. Beyond that it only starves the rank being awaited.
std::chrono::microseconds choose_spin_time() {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof(cores), &cores);
  return Job::get().local_size <= CPU_COUNT(&cores) ? 500us : 0us;
}

/// Equal only for processes whose ids mean the same to each other.
std::string process_space() {
  std::array<char, 64> boot{};
  const int file = ::open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
  const auto length = std::max<ssize_t>(read(file, boot.data(), 36), 0);
  close(file);
  struct stat space{};
  stat("/proc/self/ns/pid", &space);
  return fmt::format("{}:{}", std::string_view(boot.data(), length), space.st_ino);
}

void* map_file(int file, size_t bytes) {
  struct stat status{};
  if (file < 0 || fstat(file, &status) != 0 || std::cmp_not_equal(status.st_size, bytes)) {
    return nullptr;
  }
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return memory == MAP_FAILED ? nullptr : memory;
}

}  // namespace

// The memory is a nameless file that others open through its creator's /proc entry. So only the
// same user can reach it, /dev/shm's size does not limit it, and it ends with its last user.
std::unique_ptr<ShmChannel> ShmChannel::open(const Membership& members) {
  auto& job = Job::get();
  const size_t bytes = sizeof(Mailbox) * members.ranks.size();
  Mailbox* mailboxes = nullptr;
  int file = -1;
  uint64_t token = 0;
  if (members.index == 0) {
    file = memfd_create("tessera", MFD_CLOEXEC);
    if (ftruncate(file, static_cast<off_t>(bytes)) == 0) {
      mailboxes = static_cast<Mailbox*>(map_file(file, bytes));
    }
    if (mailboxes != nullptr) {
      token = mailboxes->token = std::random_device()() | uint64_t{1} << 32;
    }
  }
  const std::string own_space = process_space();
  const auto cards =
      job.exchange(members.key + "/shm", members.ranks,
                   fmt::format("{} {} {} {}", own_space, getpid(), file, token), members.timeout);
  std::vector<pid_t> processes(cards.size());
  bool same_host = true;
  int creator_file = -1;
  for (size_t member = cards.size(); member-- > 0;) {
    std::string space;
    std::istringstream(cards[member]) >> space >> processes[member] >> creator_file >> token;
    same_host = same_host && space == own_space;
  }
  if (same_host && members.index != 0) {
    const auto path = fmt::format("/proc/{}/fd/{}", processes[0], creator_file);
    file = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
    mailboxes = static_cast<Mailbox*>(map_file(file, bytes));
  }
  std::unique_ptr<ShmChannel> channel(
      mailboxes == nullptr ? nullptr : new ShmChannel(members, mailboxes, processes));
  const bool mapped = same_host && channel && mailboxes->token == token;
  const auto votes = job.exchange(members.key + "/shm-mapped", members.ranks, mapped ? "yes" : "no",
                                  members.timeout);
  close(file);
  return std::ranges::count(votes, "no") == 0 ? std::move(channel) : nullptr;
}

ShmChannel::ShmChannel(Membership members, Mailbox* mailboxes, const std::vector<pid_t>& processes)
    : members_(std::move(members)), mailboxes_(mailboxes), spin_time_(choose_spin_time()) {
  for (const pid_t process : processes) {
    exits_.push_back(static_cast<int>(syscall(SYS_pidfd_open, process, 0)));
  }
}

ShmChannel::~ShmChannel() {
  std::ranges::for_each(exits_, close);
  munmap(mailboxes_, sizeof(Mailbox) * members_.ranks.size());
}

ShmChannel::Slot& ShmChannel::outgoing() {
  return mailboxes_[members_.index].slots[(round_ + 1) % 2];
}

const ShmChannel::Slot& ShmChannel::incoming(int64_t member) const {
  return mailboxes_[member].slots[round_ % 2];
}

bool ShmChannel::has_arrived(int64_t member) const {
  return mailboxes_[member].rounds.load() != round_ - 1;
}

void ShmChannel::meet(const Call& call) {
  auto& own = mailboxes_[members_.index];
  own.rounds.store(++round_);
  if (own.sleepers.load() > 0) {
    syscall(SYS_futex, &own.rounds, FUTEX_WAKE, INT32_MAX, nullptr, nullptr, 0);
  }
  for (int64_t member = 0; member < std::ssize(members_.ranks); ++member) {
    if (has_arrived(member)) {
      continue;
    }
    for (const auto until = Clock::now() + spin_time_;
         !has_arrived(member) && Clock::now() < until;) {
      relax();
    }
    sleep_until_arrival(member, call);
  }
}

void ShmChannel::sleep_until_arrival(int64_t member, const Call& call) {
  auto& mailbox = mailboxes_[member];
  const auto deadline = Clock::now() + members_.timeout;
  while (!has_arrived(member)) {
    constexpr timespec kTick{.tv_sec = 0, .tv_nsec = 100'000'000};
    mailbox.sleepers.fetch_add(1);
    syscall(SYS_futex, &mailbox.rounds, FUTEX_WAIT, round_ - 1, &kTick, nullptr, 0);
    mailbox.sleepers.fetch_sub(1);
    pollfd exit{.fd = exits_[member], .events = POLLIN};
    const bool exited = !has_arrived(member) && poll(&exit, 1, 0) > 0;
    if (has_arrived(member)) {
      return;
    }
    Job::get().check_alive(exited ? 200ms : 0ms);
    const int64_t rank = members_.ranks[member];
    TESSERA_CHECK(!exited, "rank {} exited while others waited for it in {}.", rank,
                  describe(call));
    TESSERA_CHECK(Clock::now() < deadline, "timed out after {} s waiting for rank {} in {}.",
                  std::chrono::duration<double>(members_.timeout).count(), rank, describe(call));
  }
}

}  // namespace tessera::detail
