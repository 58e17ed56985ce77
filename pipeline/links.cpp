#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include <ATen/ATen.h>

#include <tessera/pipeline/links.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {

struct Links::Outbox {
  void drain(Group& link, int64_t receiver) {
    const ScopedValue<std::string_view> op(Recording::op, "pipeline");
    std::unique_lock lock(mutex);
    for (; !queue.empty() && !error; queue.pop_front()) {
      const PeerMessages sent{{receiver, std::move(queue.front())}};
      lock.unlock();
      std::exception_ptr failure;
      try {
        link.send_receive(sent, {})();
      } catch (...) {
        failure = std::current_exception();
      }
      lock.lock();
      error = failure;
    }
    is_draining = false;
    drained.notify_all();
  }

  std::mutex mutex;
  std::condition_variable drained;
  std::deque<Message> queue;
  std::exception_ptr error;
  bool is_draining = false;
};

void Links::send(int64_t receiver, Message message) {
  if (is_dry_run(world_)) {
    return;
  }
  for (auto& piece : message) {
    piece = piece.is_cpu() ? piece : piece.cpu();
  }
  auto& outbox = outboxes_[receiver];
  outbox = outbox ? outbox : std::make_shared<Outbox>();
  const std::scoped_lock lock(outbox->mutex);
  outbox->queue.push_back(std::move(message));
  if (!std::exchange(outbox->is_draining, true)) {
    // Detached, so that a rank that throws reports it at once and does not wait for its sends.
    std::thread([outbox, receiver, world = world_] {
      outbox->drain(link_between(world, world.rank(), receiver), receiver);
    }).detach();
  }
}

void Links::receive(int64_t sender, const Message& targets) const {
  const ScopedValue<std::string_view> op(Recording::op, "pipeline");
  link_between(world_, sender, world_.rank()).send_receive({}, {{sender, targets}})();
}

void Links::flush() {
  for (const auto& [receiver, outbox] : outboxes_) {
    std::unique_lock lock(outbox->mutex);
    outbox->drained.wait(lock, [&] { return !outbox->is_draining; });
    if (outbox->error) {
      std::rethrow_exception(outbox->error);
    }
  }
}

}  // namespace tessera::detail
