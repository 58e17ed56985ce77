#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <tessera/pipeline/links.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {
namespace {

/// The sender is the first member of a link, and the receiver the second.
Completion pass_along(Group& link, const at::Tensor& tensor) {
  const ScopedValue<std::string_view> op(Recording::op, "pipeline");
  const Message nothing{tensor.new_empty({0})};
  const Message data{tensor};
  const bool sends = link.index() == 0;
  return link.all_to_all({}, byte_size(data), {nothing, sends ? data : nothing},
                         {sends ? nothing : data, nothing});
}

}  // namespace

struct Links::Outbox {
  struct Letter {
    at::Tensor tensor;
    /// On a GPU, the point in the sender's stream at which the tensor is ready.
    std::shared_ptr<c10::Event> ready;
  };

  void add(at::Tensor tensor) {
    std::shared_ptr<c10::Event> ready;
    if (!tensor.is_cpu()) {
      const c10::impl::VirtualGuardImpl streams(tensor.device().type());
      ready = std::make_shared<c10::Event>(tensor.device().type());
      ready->record(streams.getStream(tensor.device()));
      if (!stream) {
        stream = streams.getStreamFromGlobalPool(tensor.device(), /*isHighPriority=*/true);
      }
    }
    queue.push_back({std::move(tensor), std::move(ready)});
  }

  void drain(Group& link) {
    std::unique_lock lock(mutex);
    for (; !queue.empty() && !error; queue.pop_front()) {
      const auto letter = queue.front();
      lock.unlock();
      std::exception_ptr failure;
      try {
        const c10::OptionalStreamGuard aside(letter.ready ? stream : std::nullopt);
        if (letter.ready) {
          letter.ready->block(stream.value());
          // So that the tensor can be let go of before the send has run.
          c10::impl::VirtualGuardImpl(letter.tensor.device().type())
              .recordDataPtrOnStream(letter.tensor.storage().data_ptr(), stream.value());
        }
        pass_along(link, letter.tensor)();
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
  std::deque<Letter> queue;
  /// On the compute stream, a send would wait for what was queued after it, such as a receive. Two
  /// stages could then wait for each other.
  std::optional<c10::Stream> stream;
  std::exception_ptr error;
  bool is_draining = false;
};

void Links::send(int64_t receiver, at::Tensor tensor) {
  if (is_dry_run(world_)) {
    return;
  }
  auto& outbox = outboxes_[receiver];
  outbox = outbox ? outbox : std::make_shared<Outbox>();
  const std::scoped_lock lock(outbox->mutex);
  outbox->add(std::move(tensor));
  if (!std::exchange(outbox->is_draining, true)) {
    // Detached, so that a rank that throws reports it at once and does not wait for its sends.
    std::thread([outbox, receiver, world = world_] {
      outbox->drain(link_between(world, world.rank(), receiver));
    }).detach();
  }
}

void Links::receive(int64_t sender, const at::Tensor& target) const {
  pass_along(link_between(world_, sender, world_.rank()), target)();
}

void Links::flush() {
  for (const auto& [receiver, outbox] : outboxes_) {
    std::unique_lock lock(outbox->mutex);
    outbox->drained.wait(lock, [&] { return !outbox->is_draining; });
    if (outbox->error) {
      std::rethrow_exception(outbox->error);
    }
    // Later kernels may write to what was sent.
    if (const auto& stream = outbox->stream) {
      c10::Event sent(stream->device_type());
      sent.record(*stream);
      sent.block(c10::impl::VirtualGuardImpl(stream->device_type()).getStream(stream->device()));
    }
  }
}

}  // namespace tessera::detail
