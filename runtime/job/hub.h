#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <thread>

#include <tessera/runtime/job/activity.h>

namespace tessera::detail {

inline constexpr std::chrono::milliseconds kHeartbeat{100};

/// One of the ranks of a job, or one of its launchers.
struct Identity {
  /// "rank" or "node".
  std::string noun;
  int64_t index = 0;
  int64_t count = 1;
  std::chrono::milliseconds timeout;
  /// Text that must be equal on all members, such as the library's version and the world's size.
  std::string version;
  std::string host = host_name();
  /// How many members a node has, if that is known. It lets a missing node be named.
  int64_t per_node = 0;

  /// How long a member may give no sign of life.
  std::chrono::milliseconds patience() const {
    return std::max(timeout, std::chrono::milliseconds(2000));
  }
};

/// A thread of member 0, to which every member's Watch connects. It decides the job's first failure
/// and tells everyone, finds who is at fault for a timeout, and gathers texts.
///
/// c10d's store cannot do this: it does not show that a client has died, and its calls block for
/// ever when the server is frozen or cut off.
class Hub {
 public:
  /// `announce` gets the first failure before any member hears of it.
  Hub(Identity identity, const std::string& address,
      std::function<void(const std::string&)> announce);
  ~Hub();

  const Endpoint& endpoint() const { return endpoint_; }
  /// A member must show this, which keeps other jobs out.
  const std::string& token() const { return token_; }
  /// Waits until all other members have come and gone, and says whether they have.
  bool wait_until_alone(std::chrono::milliseconds limit);
  bool has_failed() const { return has_failed_; }

 private:
  using Time = std::chrono::milliseconds;

  struct Connection {
    PacketSocket socket;
    Time accepted;
    int64_t member = -1;
    bool has_shown_token = false;
    bool is_rejected = false;
  };
  struct Gathering {
    Ranks members;
    std::string what;
    /// Each member's request number and text.
    std::map<int64_t, std::pair<std::string, std::string>> arrived;
  };
  struct Question {
    int64_t member;
    std::string request;
    WaitStatus wait;
    Time timeout;
    Time asked;
  };

  void serve();
  void drop_strangers();
  void receive(Connection& connection);
  void admit(Connection& connection, const Packet& hello);
  void handle(int64_t member, const Packet& packet);
  void gather(int64_t member, const Packet& packet);
  void depart(int64_t member);
  void beat();
  void refuse_hopeless_waits();
  void answer_questions();
  Ranks missing_from(const std::string& gathering) const;
  /// The roster, with those last heard before `time` marked as silent.
  Roster roster_since(Time time) const;
  void send(int64_t member, const Packet& packet);
  void conclude(const std::string& cause);

  Identity identity_;
  std::function<void(const std::string&)> announce_;
  Descriptor listener_;
  Endpoint endpoint_;
  std::string token_;

  std::list<Connection> connections_;
  std::vector<PacketSocket*> sockets_;
  Roster roster_;
  RunningClock clock_;
  Time now_{};
  std::vector<Time> heard_;
  std::map<std::string, Gathering> gatherings_;
  std::vector<Question> questions_;
  std::optional<std::string> verdict_;

  std::mutex mutex_;
  std::condition_variable departed_;
  int64_t departures_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace tessera::detail
