#include <sys/eventfd.h>

#include <tessera/runtime/job/watch.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/signal_block.h>

namespace tessera::detail {

using namespace std::chrono_literals;

Watch::Watch(Identity identity, Descriptor socket, const std::string& token, Hooks hooks)
    : identity_(std::move(identity)),
      hooks_(std::move(hooks)),
      socket_(std::move(socket)),
      is_deputy_(identity_.index == 1),
      wakeup_(eventfd(0, EFD_CLOEXEC)) {
  socket_.send(
      {"hello", token, std::to_string(identity_.index), identity_.host, identity_.version});
  const SignalBlock quiet;
  thread_ = std::thread([this] { run(); });
}

Watch::~Watch() {
  is_stopping_ = true;
  eventfd_write(wakeup_.get(), 1);
  thread_.join();
}

void Watch::run() {
  RunningClock clock;
  std::chrono::milliseconds heard{};
  std::chrono::milliseconds next_beat{};
  while (!is_stopping_) {
    std::unique_lock lock(mutex_);
    std::array events{socket_.events(), pollfd{.fd = wakeup_.get(), .events = POLLIN}};
    lock.unlock();
    poll(events.data(), events.size(), static_cast<int>(kWaitTick.count()));
    lock.lock();
    const auto packets = socket_.pump();
    const bool is_open = socket_.is_open();
    lock.unlock();
    const auto now = clock.elapsed();
    for (const auto& packet : packets) {
      heard = now;
      handle(packet);
    }
    if (is_stopping_ || !has_hub_) {
      return;
    }
    if (!is_open) {
      lose_hub(fmt::format("{}: {}.{}", name_with_hosts({0}, {hub_host_}, identity_.noun),
                           kVanished, mention_last(hub_collective_)),
               is_deputy_);
    } else if (now - heard > identity_.patience()) {
      lose_hub(explain_silent_hub(identity_.patience()), is_deputy_);
    } else if (now >= next_beat) {
      next_beat = now + kHeartbeat;
      send(encode_status(hooks_.status()));
    }
  }
}

void Watch::handle(const Packet& packet) {
  const std::string& kind = packet[0];
  if (kind == "verdict" && packet.size() == 2) {
    conclude(packet[1], /*speaks=*/false);
  } else if (kind == "refused" && packet.size() == 2) {
    lose_hub(packet[1], /*speaks=*/true);
  } else if (kind == "exited" && packet.size() == 4) {
    hooks_.on_exit(std::stoll(packet[1]), std::stoll(packet[2]), packet[3]);
  } else if (kind == "beat" && packet.size() == 4) {
    const std::scoped_lock lock(mutex_);
    hub_host_ = packet[1];
    hub_collective_ = packet[2];
    is_deputy_ = !packet[3].empty();
  } else if (packet.size() >= 2) {
    const std::scoped_lock lock(mutex_);
    if (auto request = requests_.extract(packet[1])) {
      request.mapped().set_value(kind == "answer" ? Answer{{packet.begin() + 2, packet.end()}}
                                                  : Answer{.denial = packet.back()});
    }
  }
}

void Watch::send(const Packet& packet) {
  const std::scoped_lock lock(mutex_);
  socket_.send(packet);
}

std::future<Watch::Answer> Watch::ask(Packet packet) {
  const std::scoped_lock lock(mutex_);
  const auto number = std::to_string(++request_count_);
  packet.insert(packet.begin() + 1, number);
  std::promise<Answer> promise;
  auto answer = promise.get_future();
  if (has_hub_) {
    requests_.emplace(number, std::move(promise));
    socket_.send(packet);
  } else {
    promise.set_value({.denial = failure_});
  }
  return answer;
}

std::future<Watch::Answer> Watch::gather(const std::string& key, const Ranks& members,
                                         const std::string& what, const std::string& text) {
  return ask({"gather", key, encode_ranks(members), what, text});
}

std::optional<std::string> Watch::explain(int64_t serial, std::chrono::milliseconds timeout) {
  send(encode_status(hooks_.status()));
  auto reply = ask({"explain", std::to_string(serial), std::to_string(timeout.count())});
  for (RunningClock clock; reply.wait_for(10ms) != std::future_status::ready;) {
    if (auto cause = failure()) {
      return cause;
    }
    if (clock.elapsed() > 3s) {
      return explain_silent_hub(timeout);
    }
  }
  const auto answer = reply.get();
  return answer.texts.empty() ? answer.denial : answer.texts[0];
}

std::string Watch::explain_silent_hub(std::chrono::milliseconds timeout) {
  auto own = hooks_.status();
  // Whoever this member waits for, the hub is the one that is known to be silent.
  for (auto& wait : own.waits) {
    wait.awaited = {0};
  }
  const std::scoped_lock lock(mutex_);
  return explain_silence({identity_.noun,
                          {hub_host_},
                          {Presence::Silent, Presence::Present},
                          {RankStatus{hub_collective_}, own}},
                         {0}, in_seconds(timeout));
}

void Watch::fail(const std::string& cause) {
  send({"fail", cause});
}

std::optional<std::string> Watch::failure(std::chrono::milliseconds wait) {
  std::unique_lock lock(mutex_);
  concluded_.wait_for(lock, wait, [&] { return failure_.has_value(); });
  return failure_;
}

void Watch::leave() {
  send(encode_status(hooks_.status()));
  // Member 0 stays to serve the others, and must still hear of their failures.
  is_stopping_ = identity_.index != 0;
  send({"leave"});
}

void Watch::lose_hub(const std::string& cause, bool speaks) {
  // A launcher ends all members when the first exits, so the others give the member that prints the
  // error time to do so.
  if (!speaks && !failure()) {
    std::this_thread::sleep_for(250ms);
  }
  conclude(cause, speaks);
  const std::scoped_lock lock(mutex_);
  has_hub_ = false;
  for (auto& [number, promise] : std::exchange(requests_, {})) {
    promise.set_value({.denial = failure_});
  }
}

void Watch::conclude(const std::string& cause, bool speaks) {
  if (failure()) {
    return;
  }
  hooks_.on_failure(cause, speaks);
  const std::scoped_lock lock(mutex_);
  failure_ = cause;
  concluded_.notify_all();
}

}  // namespace tessera::detail
