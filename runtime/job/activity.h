#pragma once

#include <list>
#include <mutex>

#include <tessera/runtime/job/call.h>
#include <tessera/runtime/job/diagnosis.h>

namespace tessera::detail {

/// How often a waiting thread wakes to check for a failure or a timeout.
inline constexpr std::chrono::milliseconds kWaitTick{50};

/// Measures only time in which this process ran, so that a job that was suspended as a whole does
/// not time out when it goes on. It must be read several times a second.
class RunningClock {
 public:
  std::chrono::milliseconds elapsed();
  /// How long ago it was read.
  std::chrono::steady_clock::duration idle() const;

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  std::chrono::steady_clock::duration total_{};
};

inline double in_seconds(std::chrono::milliseconds time) {
  return std::chrono::duration<double>(time).count();
}

/// A wait for other ranks that has lasted longer than `kWaitTick`. While it lives it is reported to
/// the hub, and it throws when the job fails.
class Wait {
 public:
  Wait(WaitStatus status, std::chrono::milliseconds timeout);
  ~Wait();
  Wait(const Wait&) = delete;
  Wait& operator=(const Wait&) = delete;

  /// Call it every `kWaitTick`. Throws, naming the cause, if the job has failed, an awaited rank
  /// has exited, or the timeout has passed.
  void check(Ranks awaited);
  std::chrono::milliseconds elapsed() const { return elapsed_; }

 private:
  friend class Activity;

  struct Exit {
    int64_t rank;
    std::string cause;
    bool is_confirmed = false;
  };

  WaitStatus status_;
  std::chrono::milliseconds timeout_;
  RunningClock clock_;
  std::chrono::milliseconds elapsed_{};
  std::optional<Exit> exit_;
};

/// What this process has communicated and is waiting for, on all its threads. It needs no Job.
class Activity {
 public:
  /// Asks the job who is at fault for a wait, by its serial number.
  using Explain = std::function<std::optional<std::string>(int64_t, std::chrono::milliseconds)>;

  static Activity& get();

  void record(const Call& call);
  /// The last collectives that were started, oldest first.
  std::vector<std::string> history();
  RankStatus status();

  void set_explain(Explain explain);
  void set_hosts(std::vector<std::string> hosts);
  /// For example "rank 2 on alpha".
  std::string name(const Ranks& ranks);

  /// Makes every wait throw.
  void stop(const std::string& cause);
  std::optional<std::string> failure();
  /// Tells a wait that a rank that it was waiting for has exited.
  void note_exit(int64_t serial, int64_t rank, const std::string& cause);

  /// Throws an error that names the ranks at fault, so that this rank's name is not put before it.
  [[noreturn]] void blame(const std::string& cause);
  /// The cause given to `blame` that an error's message holds, if any.
  std::optional<std::string> blame_in(const std::string& message);

 private:
  friend class Wait;
  static constexpr int64_t kHistoryLength = 32;

  std::mutex mutex_;
  std::array<Call, kHistoryLength> history_{};
  int64_t calls_ = 0;
  bool uses_threads_ = false;
  std::list<Wait*> waits_;
  int64_t serials_ = 0;
  /// The last wait that threw. It is still reported, or else this rank would seem not to be
  /// waiting, and would be blamed while it unwinds.
  std::optional<WaitStatus> abandoned_;
  std::optional<std::string> failure_;
  std::list<std::string> blames_;
  std::vector<std::string> hosts_;
  Explain explain_;
};

}  // namespace tessera::detail
