#include <c10/util/ScopeExit.h>
#include <sched.h>

#include <tessera/runtime/comm/gloo/gloo_worker.h>
#include <tessera/runtime/job/activity.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/signal_block.h>

namespace tessera::detail {
namespace {

/// How long the job gets to find out why a connection was lost.
constexpr std::chrono::seconds kTimeForNews{5};

/// This thread, and those that it starts, will not interrupt another when they wake. Gloo's socket
/// thread spins while a sender holds its lock, so on that sender's core it would waste a time
/// slice.
void wake_without_preempting() {
  if (sched_getscheduler(0) == SCHED_OTHER) {
    const sched_param no_priority{};
    sched_setscheduler(0, SCHED_BATCH, &no_priority);
  }
}

}  // namespace

GlooWorker::GlooWorker(const Membership& members) : state_(std::make_shared<State>(members)) {
  // Gloo's own rendezvous would not say who is missing.
  Job::get().exchange(members.key + "/gloo-ready", members.ranks, "", members.timeout,
                      "connect " + name_ranks(members.ranks));
  close_at_exit(state_);
  {
    const SignalBlock quiet;
    std::thread([state = state_] { state->run(); }).detach();
  }
  auto stop = c10::make_scope_exit([&] { state_->stop(); });
  start(std::nullopt, &GlooChannel::connect)();
  stop.release();
}

GlooWorker::~GlooWorker() {
  state_->stop();
}

// Rank 0 lingers at exit. Were its connections open, a rank that waits for it would not notice.
void GlooWorker::close_at_exit(const std::shared_ptr<State>& state) {
  static std::mutex mutex;
  static auto* const states = new std::vector<std::weak_ptr<State>>();
  static std::once_flag once;
  std::call_once(once, [] {
    std::atexit([] {
      const std::scoped_lock lock(mutex);
      for (const auto& entry : *states) {
        if (const auto live = entry.lock()) {
          live->stop();
        }
      }
    });
  });
  const std::scoped_lock lock(mutex);
  std::erase_if(*states, [](const auto& entry) { return entry.expired(); });
  states->push_back(state);
}

Completion GlooWorker::start(std::optional<Call> call, Action action) {
  std::unique_lock lock(state_->mutex);
  if (state_->breakage) {
    std::rethrow_exception(state_->breakage);
  }
  TESSERA_CHECK(!state_->is_stopping, "a collective was started after the process began to exit.");
  auto& task = state_->queue.emplace_back(Task{std::move(action), state_->epoch});
  Completion finish = [state = state_, done = task.done.get_future().share(), call,
                       epoch = task.epoch] { state->finish(done, call, epoch); };
  lock.unlock();
  state_->has_work.notify_one();
  return finish;
}

void GlooWorker::State::stop() {
  const std::scoped_lock lock(mutex);
  is_stopping = true;
  if (!is_busy && queue.empty()) {
    channel.close();
  }
  has_work.notify_one();
}

void GlooWorker::State::run() {
  wake_without_preempting();
  std::exception_ptr last_error;
  int64_t failed_epoch = -1;
  std::unique_lock lock(mutex);
  while (true) {
    has_work.wait(lock, [&] { return is_stopping || !queue.empty(); });
    if (queue.empty()) {
      return;
    }
    Task task = std::move(queue.front());
    queue.pop_front();
    auto error = task.epoch == failed_epoch ? last_error : breakage;
    is_busy = true;
    lock.unlock();
    try {
      if (!error) {
        task.action(channel);
      }
    } catch (...) {
      error = last_error = std::current_exception();
      failed_epoch = task.epoch;
    }
    // Drops the task's tensors before it signals completion, so that the calling thread frees them.
    task.action = nullptr;
    lock.lock();
    is_busy = false;
    lock.unlock();
    error ? task.done.set_exception(error) : task.done.set_value();
    lock.lock();
  }
}

void GlooWorker::State::finish(const std::shared_future<void>& done,
                               const std::optional<Call>& call, int64_t task_epoch) {
  const auto what = [&] {
    return call ? "in " + describe(*call) : "to connect over Gloo at " + Job::get().address;
  };
  const auto timeout = channel.members().timeout;
  const auto check = [&](const std::function<void()>& action) {
    try {
      action();
    } catch (const std::exception&) {
      const std::scoped_lock lock(mutex);
      breakage = std::current_exception();
      throw;
    }
  };
  if (done.wait_for(kWaitTick) != std::future_status::ready) {
    Wait wait({.what = what()}, timeout);
    do {
      check([&] { wait.check(channel.awaited()); });
    } while (done.wait_for(kWaitTick) != std::future_status::ready);
  }
  try {
    done.get();
  } catch (const LostConnection& error) {
    check([&] {
      Wait wait({.what = what(), .is_exact = true}, timeout);
      for (; wait.elapsed() < kTimeForNews; std::this_thread::sleep_for(kWaitTick)) {
        wait.check(channel.awaited());
      }
      fail("lost the connection to {} {}: {}", Activity::get().name(channel.awaited()), what(),
           error.what());
    });
  } catch (const std::exception&) {
    const std::scoped_lock lock(mutex);
    epoch = std::max(epoch, task_epoch + 1);
    throw;
  }
}

}  // namespace tessera::detail
