#include <sys/socket.h>

#include <tessera/runtime/job/watch.h>

#include "support/common.h"
#include "support/processes.h"

namespace tessera::testing {
namespace {

using namespace std::chrono_literals;
using detail::Presence;
using detail::WaitStatus;

detail::Identity identity_of(int64_t rank, const std::string& version = "version 1") {
  return {"rank", rank, 2, 900s, version, rank == 0 ? "alpha" : "beta"};
}

struct SmallJob {
  detail::Descriptor connect() const {
    std::string reason;
    auto socket = try_connect(hub.endpoint(), reason);
    REQUIRE_MESSAGE(socket.get() >= 0, reason);
    return socket;
  }

  detail::Watch join(const detail::Identity& identity) const {
    return {identity, connect(), hub.token(), {}};
  }

  detail::Hub hub{identity_of(0), "127.0.0.1", [](const std::string&) {}};
};

detail::Roster roster_of(const std::vector<std::vector<WaitStatus>>& waits) {
  detail::Roster roster{"rank", Words(waits.size(), "alpha"),
                        std::vector(waits.size(), Presence::Present)};
  for (const auto& own : waits) {
    roster.statuses.push_back({"", own});
  }
  return roster;
}

}  // namespace

TEST_CASE("ranks of different versions are told both") {
  const SmallJob job;
  auto first = job.join(identity_of(0));
  auto second = job.join(identity_of(1, "version 2"));
  const std::string cause = "rank 1 on beta: has version 2, but rank 0 on alpha has version 1.";
  CHECK(first.failure(100s) == cause);
  CHECK(second.failure(100s) == cause);
}

TEST_CASE("a second rank of one number, a wrong token and stray bytes do not disturb a job") {
  const SmallJob job;
  auto first = job.join(identity_of(0));
  auto second = job.join(identity_of(1));
  const auto meet = [&](const std::string& key) {
    auto early = first.gather(key, {0, 1}, "to meet", "first");
    auto late = second.gather(key, {0, 1}, "to meet", std::string("se\0cond", 7));
    CHECK(late.get().texts == early.get().texts);
  };
  meet("before");
  CHECK(count_in(job.join(identity_of(1)).failure(100s).value_or(""), "no place for it") == 1);
  CHECK(
      detail::Watch(identity_of(1), job.connect(), "another token", {}).failure(100s).has_value());
  detail::PacketSocket(job.connect()).send({"hello"});
  CHECK(send(job.connect().get(), "GET / HTTP/1.0\r\n\r\n", 18, 0) == 18);
  meet("after");
  CHECK(!job.hub.has_failed());
}

TEST_CASE("connections that never introduce themselves are dropped, and the job goes on") {
  const SmallJob job;
  auto first = job.join(identity_of(0));
  auto second = job.join(identity_of(1));
  const auto meet = [&](const std::string& key) {
    auto early = first.gather(key, {0, 1}, "to meet", "first");
    second.gather(key, {0, 1}, "to meet", "second").wait();
    CHECK(early.get().texts == Words{"first", "second"});
  };
  meet("before");
  std::vector<detail::Descriptor> idle;
  std::generate_n(std::back_inserter(idle), 20, [&] { return job.connect(); });
  for (const auto& socket : idle) {
    pollfd closed{.fd = socket.get(), .events = POLLRDHUP};
    CHECK(poll(&closed, 1, /*timeout=*/100'000) == 1);
  }
  meet("after");
}

TEST_CASE("a timeout is traced to the end of the chain, and helper threads do not hide it") {
  const auto on = [](int64_t rank) {
    return WaitStatus{.what = fmt::format("in call {}", rank), .awaited = {rank}};
  };
  auto roster = roster_of({{on(1)}, {on(2)}, {}, {}});
  const auto explanation = [&] { return explain_timeout(roster, 0, on(1), 5); };
  CHECK(explanation().starts_with("rank 2 on alpha: alive"));
  roster.statuses[2].waits = {{.awaited = {0}, .is_on_main_thread = false}};
  CHECK(explanation().starts_with("rank 2 on alpha: alive"));
  roster.statuses[2].waits = {{.awaited = {3}, .is_on_main_thread = false}};
  CHECK(explanation().starts_with("rank 3 on alpha: alive"));
  roster.presence[1] = Presence::Silent;
  CHECK(explanation().starts_with("rank 1 on alpha: frozen"));
}

TEST_CASE("only ranks that block each other in a circle are a deadlock") {
  const auto on = [](int64_t rank) { return WaitStatus{.awaited = {rank}, .is_blocking = true}; };
  CHECK(!find_deadlock(roster_of({{on(1)}, {on(2)}, {}})));
  CHECK(!find_deadlock(roster_of({{on(1)}, {WaitStatus{.awaited = {0}}}})));
  const auto found = find_deadlock(roster_of({{on(1)}, {on(2)}, {on(1)}})).value_or("");
  CHECK(count_in(found, "rank 1 on alpha waits for rank 2") == 1);
  CHECK(count_in(found, "rank 2 on alpha waits for rank 1") == 1);
  CHECK(count_in(found, "rank 0") == 0);
}

}  // namespace tessera::testing
