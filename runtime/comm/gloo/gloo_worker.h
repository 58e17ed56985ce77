#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include <tessera/runtime/comm/gloo/gloo_channel.h>

namespace tessera::detail {

/// Runs a group's collectives in order on a thread of its own. So they overlap with computation,
/// and the rank that waits for one is free to give up, which a wait inside Gloo is not.
class GlooWorker {
 public:
  using Action = std::function<void(GlooChannel&)>;

  /// Returns once all members are connected.
  explicit GlooWorker(const Membership& members);
  ~GlooWorker();

  /// Queues `action`. `call` names it in errors, and is empty for the action that connects.
  Completion start(std::optional<Call> call, Action action);

 private:
  struct Task {
    Action action;
    int64_t epoch;
    std::promise<void> done;
  };

  /// Shared with the thread, so that it outlives the worker if the thread is stuck inside Gloo.
  struct State {
    explicit State(const Membership& members) : channel(members) {}
    void run();
    void finish(const std::shared_future<void>& done, const std::optional<Call>& call,
                int64_t task_epoch);
    /// Takes no more work, and closes the connections unless they are in use.
    void stop();

    GlooChannel channel;
    std::mutex mutex;
    std::condition_variable has_work;
    std::deque<Task> queue;
    bool is_busy = false;
    bool is_stopping = false;
    /// Goes up when the rank sees a disagreement. Collectives that it started behind the one that
    /// failed are dropped, so that all members are in step again however far each had run ahead.
    int64_t epoch = 0;
    /// Why the channel can no longer be used.
    std::exception_ptr breakage;
  };

  static void close_at_exit(const std::shared_ptr<State>& state);

  std::shared_ptr<State> state_;
};

}  // namespace tessera::detail
