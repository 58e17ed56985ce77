#pragma once

#include <tessera/runtime/job/job.h>
#include <tessera/runtime/job/packet_socket.h>

// Finds who is at fault from what every rank says it is waiting for. Nothing here communicates.
namespace tessera::detail {

/// How a failure's message describes a rank that vanished. A launcher that knows the signal
/// replaces these words with it.
inline constexpr std::string_view kVanished = "was killed or crashed";
/// In a failure's message, the exit status follows these words, and the launcher parses it.
inline constexpr std::string_view kExitedWith = "exited with status ";

struct WaitStatus {
  /// Unique within its rank.
  int64_t serial = 0;
  /// Ends "waiting for rank 2 ...": for example "in all_reduce ..." or "to join the job".
  std::string what;
  Ranks awaited;
  /// The key of the exchange through the hub, if this waits for one. Only the hub then knows who is
  /// awaited.
  std::string gathering;
  /// The awaited ranks have certainly not come, as opposed to their data being on its way.
  bool is_exact = false;
  bool is_on_main_thread = true;
  /// Whether the wait can be part of a certain deadlock: it `is_exact`, is some seconds old, and no
  /// other thread of its process communicates.
  bool is_blocking = false;
};

struct RankStatus {
  std::string last_collective;
  std::vector<WaitStatus> waits;
};

Packet encode_status(const RankStatus& status);
RankStatus decode_status(const Packet& packet);
std::string encode_ranks(const Ranks& ranks);
Ranks decode_ranks(const std::string& text);

enum class Presence : uint8_t { Absent, Present, Silent, Left };

/// The ranks of a job, or its launchers, as the hub knows them.
struct Roster {
  /// "rank" or "node".
  std::string noun;
  std::vector<std::string> hosts;
  std::vector<Presence> presence;
  std::vector<RankStatus> statuses;

  std::string name(const Ranks& members) const;
};

/// "ranks 0, 1 on alpha and rank 2 on beta". Hosts that are not known are left out.
std::string name_with_hosts(const Ranks& ranks, const std::vector<std::string>& hosts,
                            std::string_view noun = "rank");
/// " [last known collective: ...]", or "" if there was none.
std::string mention_last(const std::string& collective);

/// Follows a wait that timed out through all who are waiting themselves, and names those at its
/// end.
std::string explain_timeout(const Roster& roster, int64_t waiter, const WaitStatus& wait,
                            double seconds);
std::string explain_silence(const Roster& roster, const Ranks& silent, double seconds);
std::string explain_exit(const Roster& roster, int64_t member, const std::string& what);
/// Ranks that certainly wait for each other for ever, which need not wait for the timeout.
std::optional<std::string> find_deadlock(const Roster& roster);

}  // namespace tessera::detail
