#pragma once

#include <future>

#include <tessera/runtime/job/hub.h>

namespace tessera::detail {

/// A member's connection to the hub. Its thread reports the member's status and learns of failures,
/// whatever the member's other threads are doing. Any thread may call it.
class Watch {
 public:
  /// Called on the watch's thread.
  struct Hooks {
    std::function<RankStatus()> status = [] { return RankStatus(); };
    /// Gets the job's failure once. `speaks` is set if it falls to this member to print it.
    std::function<void(const std::string& cause, bool speaks)> on_failure = [](auto&, bool) {};
    std::function<void(int64_t serial, int64_t rank, const std::string& cause)> on_exit =
        [](int64_t, int64_t, auto&) {};
  };

  /// The texts that were asked for, or else why there are none.
  struct Answer {
    std::vector<std::string> texts;
    std::optional<std::string> denial;
  };

  Watch(Identity identity, Descriptor socket, const std::string& token, Hooks hooks);
  ~Watch();

  /// Each of `members` gives a text under a key that is used only once, and gets all of them.
  std::future<Answer> gather(const std::string& key, const Ranks& members, const std::string& what,
                             const std::string& text);
  /// Who is at fault for a wait that is in this member's status.
  std::optional<std::string> explain(int64_t serial, std::chrono::milliseconds timeout);
  /// Reports a failure. The first cause that reaches the hub becomes the job's.
  void fail(const std::string& cause);
  std::optional<std::string> failure(std::chrono::milliseconds wait = {});
  /// Says that this member has ended well.
  void leave();

 private:
  void run();
  void handle(const Packet& packet);
  void send(const Packet& packet);
  std::future<Answer> ask(Packet packet);
  std::string explain_silent_hub(std::chrono::milliseconds timeout);
  void lose_hub(const std::string& cause, bool speaks);
  void conclude(const std::string& cause, bool speaks);

  Identity identity_;
  Hooks hooks_;
  std::mutex mutex_;
  std::condition_variable concluded_;
  PacketSocket socket_;
  std::map<std::string, std::promise<Answer>> requests_;
  int64_t request_count_ = 0;
  std::optional<std::string> failure_;
  bool has_hub_ = true;
  /// The hub's host and rank 0's last collective, from heartbeats, for the error if the hub is
  /// lost.
  std::string hub_host_;
  std::string hub_collective_;
  bool is_deputy_;
  std::atomic<bool> is_stopping_ = false;
  Descriptor wakeup_;
  std::thread thread_;
};

}  // namespace tessera::detail
