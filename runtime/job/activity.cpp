#include <unistd.h>

#include <tessera/runtime/job/activity.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMostBlames = 8;

bool is_main_thread() {
  thread_local const bool is_main = gettid() == getpid();
  return is_main;
}

}  // namespace

std::chrono::milliseconds RunningClock::elapsed() {
  const auto now = std::chrono::steady_clock::now();
  total_ += std::min<decltype(total_)>(now - std::exchange(last_, now), 500ms);
  return std::chrono::duration_cast<std::chrono::milliseconds>(total_);
}

std::chrono::steady_clock::duration RunningClock::idle() const {
  return std::chrono::steady_clock::now() - last_;
}

Wait::Wait(WaitStatus status, std::chrono::milliseconds timeout)
    : status_(std::move(status)), timeout_(timeout) {
  auto& activity = Activity::get();
  const std::scoped_lock lock(activity.mutex_);
  status_.serial = ++activity.serials_;
  status_.is_on_main_thread = is_main_thread();
  activity.uses_threads_ |= !is_main_thread();
  activity.abandoned_.reset();
  activity.waits_.push_back(this);
}

Wait::~Wait() {
  auto& activity = Activity::get();
  const std::scoped_lock lock(activity.mutex_);
  activity.waits_.remove(this);
}

void Wait::check(Ranks awaited) {
  auto& activity = Activity::get();
  std::unique_lock lock(activity.mutex_);
  status_.awaited = std::move(awaited);
  elapsed_ = clock_.elapsed() + kWaitTick;
  auto cause = activity.failure_;
  // The awaited rank may have arrived just before it exited. So its exit counts only if it is still
  // awaited at the second check after the hub reported it.
  if (!cause && exit_ && std::exchange(exit_->is_confirmed, true) &&
      std::ranges::count(status_.awaited, exit_->rank) > 0) {
    cause = exit_->cause;
  }
  if (!cause && elapsed_ < timeout_) {
    return;
  }
  if (const auto explain = activity.explain_; explain && !cause) {
    lock.unlock();
    cause = explain(status_.serial, timeout_);
    lock.lock();
    cause = activity.failure_ ? activity.failure_ : cause;
  }
  activity.abandoned_ = status_;
  lock.unlock();
  if (cause) {
    activity.blame(*cause);
  }
  fail("timed out after {} s waiting for {} {}.", in_seconds(timeout_),
       status_.awaited.empty() ? "the others" : activity.name(status_.awaited), status_.what);
}

Activity& Activity::get() {
  // Never destroyed, since threads use it until the process ends.
  static auto* const activity = new Activity();
  return *activity;
}

void Activity::record(const Call& call) {
  const std::scoped_lock lock(mutex_);
  history_[calls_++ % kHistoryLength] = call;
  uses_threads_ |= !is_main_thread();
  abandoned_.reset();
}

std::vector<std::string> Activity::history() {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> lines;
  for (int64_t index = std::max<int64_t>(calls_ - kHistoryLength, 0); index < calls_; ++index) {
    const auto& call = history_[index % kHistoryLength];
    lines.push_back(fmt::format("#{} {}", call.sequence, describe(call)));
  }
  return lines;
}

RankStatus Activity::status() {
  RankStatus status;
  std::optional<Call> last;
  {
    const std::scoped_lock lock(mutex_);
    // Barriers and checks, which have no axis, would say little about where the rank is.
    for (int64_t age = 1; age <= std::min(calls_, kHistoryLength) && !last; ++age) {
      if (const auto& call = history_[(calls_ - age) % kHistoryLength]; call.axis[0] != '\0') {
        last = call;
      }
    }
    for (const auto* wait : waits_) {
      status.waits.push_back(wait->status_);
      // Only blocking waits can be declared a deadlock, which ends the job. A short timeout is left
      // to run out instead, since that gives an error that the program can catch.
      status.waits.back().is_blocking = wait->status_.is_exact && !uses_threads_ &&
                                        wait->timeout_ > 5s && wait->elapsed_ > 2s &&
                                        wait->clock_.idle() < 300ms;
    }
    if (abandoned_ && waits_.empty()) {
      status.waits.push_back(*abandoned_);
    }
  }
  status.last_collective = last ? describe(*last) : "";
  return status;
}

void Activity::set_explain(Explain explain) {
  const std::scoped_lock lock(mutex_);
  explain_ = std::move(explain);
}

void Activity::set_hosts(std::vector<std::string> hosts) {
  const std::scoped_lock lock(mutex_);
  hosts_ = std::move(hosts);
}

std::string Activity::name(const Ranks& ranks) {
  const std::scoped_lock lock(mutex_);
  return name_with_hosts(ranks, hosts_);
}

void Activity::stop(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  failure_ = cause;
}

std::optional<std::string> Activity::failure() {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

void Activity::note_exit(int64_t serial, int64_t rank, const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  for (auto* wait : waits_) {
    if (wait->status_.serial == serial && (!wait->exit_ || wait->exit_->rank != rank)) {
      wait->exit_ = Wait::Exit{rank, cause};
    }
  }
}

void Activity::blame(const std::string& cause) {
  {
    const std::scoped_lock lock(mutex_);
    blames_.push_front(cause);
    blames_.resize(std::min(blames_.size(), kMostBlames));
  }
  fail("{}", cause);
}

std::optional<std::string> Activity::blame_in(const std::string& message) {
  const std::scoped_lock lock(mutex_);
  for (const auto& cause : blames_) {
    if (message.find(cause) != std::string::npos) {
      return cause;
    }
  }
  return std::nullopt;
}

}  // namespace tessera::detail
