#pragma once

#include <variant>

#include <tessera/pipeline/schedule.h>

namespace tessera::detail {

/// Results of actions that one mesh sends to another and receives from it, all at once.
struct Exchange {
  int64_t peer;
  int64_t sends = 0;
  int64_t receives = 0;
};

using Task = std::variant<Schedule::Action, Exchange>;

/// A mesh's actions, with its exchanges between them. Throws if the schedule is not valid.
///
/// The lists of all meshes follow one order, that of the schedule's clock. So they cannot deadlock
/// even if each exchange holds up its mesh until the peer has reached it too, as NCCL's may.
std::vector<Task> tasks_of(const Schedule& schedule, int64_t mesh, bool trains);

}  // namespace tessera::detail
