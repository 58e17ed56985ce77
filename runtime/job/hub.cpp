#include <random>
#include <set>

#include <sys/socket.h>

#include <tessera/runtime/job/hub.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/signal_block.h>

namespace tessera::detail {
namespace {

/// A member that has sent no heartbeat for this long counts as silent, and its last status is no
/// longer trusted.
constexpr std::chrono::milliseconds kStale{1000};
/// How long a new connection has to show the job's token, and how many connections without one are
/// allowed beyond those that absent members need.
constexpr std::chrono::milliseconds kTimeToIntroduce{3000};
constexpr int64_t kMostStrangers = 4;

}  // namespace

Hub::Hub(Identity identity, const std::string& address,
         std::function<void(const std::string&)> announce)
    : identity_(std::move(identity)),
      announce_(std::move(announce)),
      listener_(listen_on({address})),
      endpoint_(local_endpoint(listener_)),
      sockets_(identity_.count),
      roster_{identity_.noun, std::vector<std::string>(identity_.count),
              std::vector(identity_.count, Presence::Absent),
              std::vector<RankStatus>(identity_.count)},
      heard_(identity_.count) {
  std::random_device random;
  token_ = fmt::format("{:08x}{:08x}", random(), random());
  for (int64_t member = 0; member < identity_.count && identity_.per_node > 0; ++member) {
    roster_.hosts[member] = fmt::format("node {}", member / identity_.per_node);
  }
  const SignalBlock quiet;
  thread_ = std::thread([this] { serve(); });
}

Hub::~Hub() {
  is_stopping_ = true;
  shutdown(listener_.get(), SHUT_RDWR);
  thread_.join();
}

bool Hub::wait_until_alone(std::chrono::milliseconds limit) {
  std::unique_lock lock(mutex_);
  return departed_.wait_for(lock, limit, [&] { return departures_ == identity_.count - 1; });
}

void Hub::serve() {
  for (Time next_beat{}; !is_stopping_;) {
    std::vector<pollfd> events;
    for (const auto& connection : connections_) {
      events.push_back(connection.socket.events());
    }
    events.push_back({.fd = listener_.get(), .events = POLLIN});
    poll(events.data(), events.size(), static_cast<int>(kHeartbeat.count()));
    now_ = clock_.elapsed();
    auto event = events.begin();
    for (auto& connection : connections_) {
      if (event++->revents != 0) {
        receive(connection);
      }
    }
    connections_.remove_if(
        [](auto& entry) { return entry.is_rejected || !entry.socket.is_open(); });
    drop_strangers();
    while (Descriptor socket{accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
      connections_.push_back({PacketSocket(std::move(socket)), now_});
      drop_strangers();
    }
    if (now_ >= next_beat) {
      next_beat = now_ + kHeartbeat;
      beat();
    }
  }
}

// Closes connections that have not shown the token, since each takes a file descriptor that this
// process may need for a checkpoint.
void Hub::drop_strangers() {
  // A member that is still starting may be slow to send its token, and connects twice: once to
  // "knock" and once to say "hello".
  const int64_t absent = identity_.count - std::ranges::count(roster_.presence, Presence::Present);
  const Time allowed = absent > 0 ? identity_.patience() : kTimeToIntroduce;
  int64_t surplus = std::ranges::count(connections_, false, &Connection::has_shown_token) -
                    2 * absent - kMostStrangers;
  connections_.remove_if([&](const Connection& connection) {
    return !connection.has_shown_token && (surplus-- > 0 || now_ - connection.accepted > allowed);
  });
}

void Hub::receive(Connection& connection) {
  try {
    for (const auto& packet : connection.socket.pump()) {
      if (connection.member >= 0) {
        handle(connection.member, packet);
      } else if (!connection.is_rejected) {
        admit(connection, packet);
      }
    }
  } catch (const std::logic_error&) {  // a packet with missing or malformed fields
    connection.is_rejected = true;
  }
  const int64_t member = connection.member;
  if (member >= 0 && (connection.is_rejected || !connection.socket.is_open())) {
    sockets_[member] = nullptr;
    if (roster_.presence[member] != Presence::Left) {
      conclude(fmt::format("{}: {}.{}", roster_.name({member}), kVanished,
                           mention_last(roster_.statuses[member].last_collective)));
      depart(member);
    }
  }
}

void Hub::admit(Connection& connection, const Packet& hello) {
  connection.is_rejected = true;
  if ((hello[0] != "hello" && hello[0] != "knock") || hello.at(1) != token_) {
    return;
  }
  connection.has_shown_token = true;
  const int64_t member = std::stoll(hello.at(2));
  // A rank's script may run several programs in turn. A member that has left this hub and knocks
  // from its next program is told so, and then waits for this hub to end.
  if (hello[0] == "knock") {
    if (roster_.presence.at(member) == Presence::Left) {
      connection.is_rejected = false;
      connection.socket.send({"left"});
    }
    return;
  }
  const std::string& host = hello.at(3);
  const std::string& version = hello.at(4);
  const auto name = fmt::format("{} {} on {}", identity_.noun, member, host);
  if (member < 0 || member >= identity_.count || roster_.presence[member] != Presence::Absent) {
    // Probably a stray from another job, which must not end this one.
    connection.socket.send(
        {"refused",
         fmt::format("{}: the job at this address and port has no place for it. Give each "
                     "job a port of its own, and each {} a number of its own below {}.",
                     name, identity_.noun, identity_.count)});
    return;
  }
  connection.is_rejected = false;
  connection.member = member;
  sockets_[member] = &connection.socket;
  roster_.hosts[member] = host;
  roster_.presence[member] = Presence::Present;
  heard_[member] = now_;
  if (verdict_) {
    send(member, {"verdict", *verdict_});
  } else if (version != identity_.version) {
    conclude(fmt::format("{}: has {}, but {} 0 on {} has {}.", name, version, identity_.noun,
                         identity_.host, identity_.version));
  }
}

void Hub::handle(int64_t member, const Packet& packet) {
  heard_[member] = now_;
  if (packet[0] == "status") {
    auto status = decode_status(packet);
    for (auto& wait : status.waits) {
      std::erase_if(wait.awaited,
                    [&](int64_t rank) { return rank < 0 || rank >= identity_.count; });
    }
    roster_.statuses[member] = std::move(status);
  } else if (packet[0] == "gather") {
    gather(member, packet);
  } else if (packet[0] == "explain") {
    const auto& waits = roster_.statuses[member].waits;
    const auto wait = std::ranges::find(waits, std::stoll(packet.at(2)), &WaitStatus::serial);
    questions_.push_back(
        {member, packet[1], waits.at(wait - waits.begin()), Time(std::stoll(packet.at(3))), now_});
  } else if (packet[0] == "fail") {
    conclude(packet.at(1));
  } else if (packet[0] == "leave" && roster_.presence[member] != Presence::Left) {
    depart(member);
  }
}

void Hub::gather(int64_t member, const Packet& packet) {
  const auto members = decode_ranks(packet.at(3));
  for (const int64_t other : members) {
    std::ignore = sockets_.at(other);
  }
  auto& gathering = gatherings_[packet[2]];
  gathering.members = members;
  gathering.what = packet.at(4);
  gathering.arrived[member] = {packet[1], packet.at(5)};
  if (gathering.arrived.size() < members.size()) {
    return;
  }
  Packet answer{"answer", ""};
  for (const int64_t other : members) {
    answer.push_back(gathering.arrived.at(other).second);
  }
  for (const auto& [other, entry] : gathering.arrived) {
    answer[1] = entry.first;
    send(other, answer);
  }
  gatherings_.erase(packet[2]);
}

void Hub::depart(int64_t member) {
  roster_.presence[member] = Presence::Left;
  const std::scoped_lock lock(mutex_);
  departures_ += member != 0 ? 1 : 0;
  departed_.notify_all();
}

void Hub::beat() {
  // One member of each host is told to print the error if the hub's own process is lost.
  std::set<std::string_view> hosts;
  for (int64_t member = 0; member < identity_.count; ++member) {
    if (roster_.presence[member] == Presence::Present) {
      const bool speaks = member != 0 && hosts.insert(roster_.hosts[member]).second;
      send(member,
           {"beat", identity_.host, roster_.statuses[0].last_collective, speaks ? "1" : ""});
    }
  }
  refuse_hopeless_waits();
  answer_questions();
  const auto roster = roster_since(now_ - kStale);
  Ranks silent;
  bool is_overdue = false;
  for (int64_t member = 0; member < identity_.count; ++member) {
    if (roster.presence[member] == Presence::Silent) {
      silent.push_back(member);
      is_overdue |= now_ - heard_[member] > identity_.patience();
    }
  }
  if (is_overdue) {
    conclude(explain_silence(roster, silent, in_seconds(identity_.patience())));
  } else if (const auto deadlock = find_deadlock(roster)) {
    conclude(*deadlock);
  }
}

void Hub::refuse_hopeless_waits() {
  const auto has_left = [&](int64_t member) { return roster_.presence[member] == Presence::Left; };
  std::erase_if(gatherings_, [&](const auto& entry) {
    const auto missing = missing_from(entry.first);
    const auto gone = std::ranges::find_if(missing, has_left);
    if (gone != missing.end()) {
      for (const auto& [member, arrival] : entry.second.arrived) {
        send(member, {"denial", arrival.first, explain_exit(roster_, *gone, entry.second.what)});
      }
    }
    return gone != missing.end();
  });
  for (int64_t member = 0; member < identity_.count; ++member) {
    for (const auto& wait : roster_.statuses[member].waits) {
      const auto gone = std::ranges::find_if(wait.awaited, has_left);
      if (wait.is_exact && gone != wait.awaited.end() && !has_left(member)) {
        send(member, {"exited", std::to_string(wait.serial), std::to_string(*gone),
                      explain_exit(roster_, *gone, wait.what)});
      }
    }
  }
}

// Tells members who is at fault for their timeouts. Each answer waits until every member has sent a
// fresh status, or `kStale` has passed.
void Hub::answer_questions() {
  std::erase_if(questions_, [&](const Question& question) {
    const auto roster = roster_since(question.asked);
    if (now_ - question.asked < kStale &&
        std::ranges::count(roster.presence, Presence::Silent) > 0) {
      return false;
    }
    auto wait = question.wait;
    if (!wait.gathering.empty()) {
      wait.awaited = missing_from(wait.gathering);
    }
    send(question.member, wait.awaited.empty()
                              ? Packet{"answer", question.request}
                              : Packet{"answer", question.request,
                                       explain_timeout(roster, question.member, wait,
                                                       in_seconds(question.timeout))});
    return true;
  });
}

Ranks Hub::missing_from(const std::string& gathering) const {
  const auto found = gatherings_.find(gathering);
  if (found == gatherings_.end()) {
    return {};
  }
  Ranks missing = found->second.members;
  std::erase_if(missing, [&](int64_t member) { return found->second.arrived.contains(member); });
  return missing;
}

Roster Hub::roster_since(Time time) const {
  Roster roster = roster_;
  for (int64_t member = 0; member < identity_.count; ++member) {
    if (roster.presence[member] == Presence::Present && heard_[member] < time) {
      roster.presence[member] = Presence::Silent;
    }
    for (auto& wait : roster.statuses[member].waits) {
      if (!wait.gathering.empty()) {
        wait.awaited = missing_from(wait.gathering);
      }
    }
  }
  return roster;
}

void Hub::send(int64_t member, const Packet& packet) {
  if (sockets_[member] != nullptr) {
    sockets_[member]->send(packet);
  }
}

void Hub::conclude(const std::string& cause) {
  if (verdict_) {
    return;
  }
  verdict_ = cause;
  has_failed_ = true;
  announce_(cause);
  // Member 0 last, since this process may end as soon as it hears.
  for (int64_t member = identity_.count; member-- > 0;) {
    send(member, {"verdict", cause});
  }
}

}  // namespace tessera::detail
