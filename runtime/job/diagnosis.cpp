#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <sstream>

#include <tessera/runtime/job/diagnosis.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

constexpr size_t kWaitFields = 7;
constexpr size_t kMostListedWaits = 6;

/// Every rank that `wait` depends on, directly or through other waiting ranks, each with the
/// nearest wait that awaits it.
std::map<int64_t, const WaitStatus*> trace_wait(const Roster& roster, const WaitStatus& wait) {
  std::map<int64_t, const WaitStatus*> reached;
  for (std::deque queue{&wait}; !queue.empty(); queue.pop_front()) {
    for (const int64_t rank : queue.front()->awaited) {
      if (reached.emplace(rank, queue.front()).second &&
          roster.presence.at(rank) == Presence::Present) {
        for (const auto& next : roster.statuses[rank].waits) {
          queue.push_back(&next);
        }
      }
    }
  }
  return reached;
}

Ranks ranks_that_are(const Roster& roster, Presence presence) {
  Ranks ranks;
  for (int64_t rank = 0; rank < std::ssize(roster.presence); ++rank) {
    if (roster.presence[rank] == presence) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

std::string list_waits(const Roster& roster, const std::set<int64_t>& ranks) {
  std::vector<std::string> lines;
  for (const int64_t rank : ranks) {
    for (const auto& wait : roster.statuses[rank].waits) {
      lines.push_back(fmt::format("\n  {} waits for {} {}", roster.name({rank}),
                                  name_with_hosts(wait.awaited, {}, roster.noun), wait.what));
    }
  }
  if (lines.size() > kMostListedWaits) {
    lines.resize(kMostListedWaits);
    lines.emplace_back("\n  and more");
  }
  return fmt::format(
      "{}\nEvery rank must use the same mesh, and run the same ops in the same order.",
      fmt::join(lines, ""));
}

std::string blame_silent(const Roster& roster, const Ranks& silent, const WaitStatus* wait,
                         double seconds) {
  return fmt::format("{}: frozen, or cut off from the network. The others timed out after {} s {}.",
                     roster.name(silent), seconds,
                     wait != nullptr ? "waiting " + wait->what : "without a sign of life") +
         mention_last(roster.statuses[silent[0]].last_collective);
}

}  // namespace

std::string encode_ranks(const Ranks& ranks) {
  return fmt::format("{}", fmt::join(ranks, " "));
}

Ranks decode_ranks(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<int64_t>(stream), {}};
}

Packet encode_status(const RankStatus& status) {
  Packet packet{"status", status.last_collective};
  const auto flag = [](bool value) { return value ? "1" : ""; };
  for (const auto& wait : status.waits) {
    packet.insert(packet.end(), {std::to_string(wait.serial), wait.what, encode_ranks(wait.awaited),
                                 wait.gathering, flag(wait.is_exact), flag(wait.is_on_main_thread),
                                 flag(wait.is_blocking)});
  }
  return packet;
}

RankStatus decode_status(const Packet& packet) {
  RankStatus status{packet.at(1)};
  for (size_t first = 2; first + kWaitFields <= packet.size(); first += kWaitFields) {
    const auto* field = &packet[first];
    status.waits.push_back({std::stoll(field[0]), field[1], decode_ranks(field[2]), field[3],
                            !field[4].empty(), !field[5].empty(), !field[6].empty()});
  }
  return status;
}

std::string name_with_hosts(const Ranks& ranks, const std::vector<std::string>& hosts,
                            std::string_view noun) {
  std::map<std::string, Ranks> by_host;
  for (const int64_t rank : ranks) {
    by_host[rank < std::ssize(hosts) ? hosts[rank] : ""].push_back(rank);
  }
  std::vector<std::string> parts;
  for (const auto& [host, there] : by_host) {
    parts.push_back(fmt::format("{}{} {}{}{}", noun, there.size() > 1 ? "s" : "",
                                fmt::join(there, ", "), host.empty() ? "" : " on ", host));
  }
  return fmt::format("{}", fmt::join(parts, " and "));
}

std::string Roster::name(const Ranks& members) const {
  return name_with_hosts(members, hosts, noun);
}

std::string mention_last(const std::string& collective) {
  return collective.empty() ? "" : fmt::format(" [last known collective: {}]", collective);
}

std::string explain_exit(const Roster& roster, int64_t member, const std::string& what) {
  return fmt::format("{}: exited while others waited for it {}.{}", roster.name({member}), what,
                     mention_last(roster.statuses[member].last_collective));
}

std::string explain_silence(const Roster& roster, const Ranks& silent, double seconds) {
  for (const int64_t rank : ranks_that_are(roster, Presence::Present)) {
    for (const auto& wait : roster.statuses[rank].waits) {
      if (std::ranges::find_first_of(wait.awaited, silent) != wait.awaited.end()) {
        return blame_silent(roster, silent, &wait, seconds);
      }
    }
  }
  return blame_silent(roster, silent, nullptr, seconds);
}

std::string explain_timeout(const Roster& roster, int64_t waiter, const WaitStatus& wait,
                            double seconds) {
  const auto reached = trace_wait(roster, wait);
  std::map<Presence, Ranks> suspects;
  Ranks running;
  // A rank whose helper thread waits may be held up by that, so it is blamed last.
  Ranks partly_running;
  std::set<int64_t> waiting{waiter};
  for (const auto& [rank, awaiting] : reached) {
    const auto& waits = roster.statuses[rank].waits;
    suspects[roster.presence[rank]].push_back(rank);
    if (waits.empty()) {
      running.push_back(rank);
    } else if (std::ranges::none_of(waits, &WaitStatus::is_on_main_thread)) {
      partly_running.push_back(rank);
    }
    waiting.insert(rank);
  }
  if (const auto& silent = suspects[Presence::Silent]; !silent.empty()) {
    return blame_silent(roster, ranks_that_are(roster, Presence::Silent), reached.at(silent[0]),
                        seconds);
  }
  if (const auto& left = suspects[Presence::Left]; !left.empty()) {
    return explain_exit(roster, left[0], reached.at(left[0])->what);
  }
  if (const auto& absent = suspects[Presence::Absent]; !absent.empty()) {
    return fmt::format("{}: late or missing. The others timed out after {} s waiting {}.",
                       roster.name(absent), seconds, reached.at(absent[0])->what);
  }
  if (const auto& late = running.empty() ? partly_running : running; !late.empty()) {
    return fmt::format("{}: alive, but did not come. The others timed out after {} s waiting {}.{}",
                       roster.name(late), seconds, reached.at(late[0])->what,
                       mention_last(roster.statuses[late[0]].last_collective));
  }
  return fmt::format(
      "timed out after {} s, with ranks waiting for each other:{}\nIf the calls are the same, the "
      "network between the ranks is down or too slow.",
      seconds, list_waits(roster, waiting));
}

std::optional<std::string> find_deadlock(const Roster& roster) {
  std::set<int64_t> stuck;
  for (const int64_t rank : ranks_that_are(roster, Presence::Present)) {
    const auto& waits = roster.statuses[rank].waits;
    if (waits.size() == 1 && waits[0].is_blocking) {
      stuck.insert(rank);
    }
  }
  // Keeps those who both wait for a stuck rank and are awaited by one.
  for (size_t before = 0; std::exchange(before, stuck.size()) != stuck.size();) {
    std::set<int64_t> awaited;
    std::set<int64_t> waiting;
    for (const int64_t rank : stuck) {
      for (const int64_t other : roster.statuses[rank].waits[0].awaited) {
        if (stuck.contains(other)) {
          awaited.insert(other);
          waiting.insert(rank);
        }
      }
    }
    std::erase_if(stuck,
                  [&](int64_t rank) { return !awaited.contains(rank) || !waiting.contains(rank); });
  }
  if (stuck.empty()) {
    return std::nullopt;
  }
  return "ranks wait for each other in different collectives:" + list_waits(roster, stuck);
}

}  // namespace tessera::detail
