#include <algorithm>
#include <tuple>

#include <tessera/pipeline/schedule_clock.h>
#include <tessera/pipeline/task_order.h>

namespace tessera::detail {
namespace {

/// An action at its start, or the sending of its result at its end.
struct ClockEvent {
  /// At any one time, sends come first, and those between two meshes follow each other.
  auto order() const {
    return std::tuple(time, mesh == receiver, std::min(mesh, receiver), std::max(mesh, receiver),
                      mesh);
  }

  double time;
  int64_t mesh;
  /// The mesh that a send goes to. It equals `mesh` if the event is the start of an action.
  int64_t receiver;
  Schedule::Action action;
};

std::vector<ClockEvent> events_in_order(const Schedule& schedule, bool trains) {
  const ScheduleClock clock(schedule);
  std::vector<ClockEvent> events;
  for (int64_t mesh = 0; mesh < std::ssize(schedule.actions); ++mesh) {
    for (const auto& action : schedule.actions[mesh]) {
      const auto& traits = traits_of(action.kind);
      if (traits.is_only_for_training && !trains) {
        continue;
      }
      const double end = clock.end_of(action);
      events.push_back({end - traits.usual_time, mesh, mesh, action});
      if (const auto consumer = consumer_of(action, schedule.stages);
          consumer && schedule.mesh_of(consumer->stage) != mesh) {
        events.push_back({end, mesh, schedule.mesh_of(consumer->stage), action});
      }
    }
  }
  std::ranges::sort(events, {}, &ClockEvent::order);
  return events;
}

}  // namespace

std::vector<Task> tasks_of(const Schedule& schedule, int64_t mesh, bool trains) {
  const auto events = events_in_order(schedule, trains);
  std::vector<std::vector<Task>> tasks(schedule.actions.size());
  const auto ends_in_exchange = [&](int64_t own, int64_t peer) {
    const auto* last = tasks[own].empty() ? nullptr : std::get_if<Exchange>(&tasks[own].back());
    return last != nullptr && last->peer == peer;
  };
  for (const auto& [time, sender, receiver, action] : events) {
    if (sender == receiver) {
      tasks[sender].emplace_back(action);
      continue;
    }
    // Sends in opposite directions share an exchange, so that both run at once.
    if (!ends_in_exchange(sender, receiver) || !ends_in_exchange(receiver, sender)) {
      tasks[sender].emplace_back(Exchange{receiver});
      tasks[receiver].emplace_back(Exchange{sender});
    }
    ++std::get<Exchange>(tasks[sender].back()).sends;
    ++std::get<Exchange>(tasks[receiver].back()).receives;
  }
  return std::move(tasks[mesh]);
}

}  // namespace tessera::detail
