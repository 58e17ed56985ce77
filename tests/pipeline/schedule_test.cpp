#include <tessera/pipeline/task_order.h>

#include "pipeline/layers.h"

namespace tessera::testing {
namespace {

int64_t most_in_flight(const std::vector<Schedule::Action>& actions) {
  int64_t now = 0;
  int64_t most = 0;
  for (const auto& action : actions) {
    if (action.kind != Schedule::Action::Kind::BackwardInput) {
      most = std::max(most, now += action.kind == Schedule::Action::Kind::Forward ? 1 : -1);
    }
  }
  return most;
}

TEST_CASE("no built-in schedule deadlocks, and plain ones idle as the closed form says") {
  for (int64_t meshes = 1; meshes <= 6; ++meshes) {
    for (int64_t parts = 1; parts <= 20; ++parts) {
      CAPTURE(meshes);
      CAPTURE(parts);
      const double bubble =
          static_cast<double>(meshes - 1) / static_cast<double>(parts + meshes - 1);
      const auto alternating = one_f_one_b(meshes, meshes, parts);
      CHECK(gpipe(meshes, meshes, parts).idle_share() == doctest::Approx(bubble));
      CHECK(alternating.idle_share() == doctest::Approx(bubble));
      CHECK(most_in_flight(alternating.actions[0]) == std::min(meshes, parts));
      for (int64_t turns = 2; turns <= 4; ++turns) {
        CHECK_NOTHROW(gpipe(meshes, turns * meshes, parts).check());
        CHECK_NOTHROW(one_f_one_b(meshes, turns * meshes, parts).check());
      }
    }
  }
  CHECK(one_f_one_b(4, 8, 8).idle_share() == doctest::Approx(3.0 / 19));
}

TEST_CASE("zero-bubble schedules idle only until the last mesh starts, in the memory of 1F1B") {
  for (int64_t meshes = 1; meshes <= 6; ++meshes) {
    for (int64_t parts = 1; parts <= 20; ++parts) {
      INFO(meshes, " meshes, ", parts, " micro-batches");
      for (const auto& schedule :
           {zero_bubble(meshes, meshes, parts), zero_bubble_v(meshes, 2 * meshes, parts)}) {
        const int64_t work = 3 * parts * schedule.stages / meshes;
        const double least =
            static_cast<double>(meshes - 1) / static_cast<double>(work + meshes - 1);
        if (parts >= std::max(meshes, schedule.stages - 1)) {
          CHECK(schedule.idle_share() == doctest::Approx(least));
        }
        CHECK(schedule.idle_share() <= one_f_one_b(meshes, meshes, parts).idle_share());
        for (const auto& actions : schedule.actions) {
          CHECK(most_in_flight(actions) <= schedule.stages);
        }
      }
    }
  }
  assert_throws([] { zero_bubble_v(2, 2, 4); }, {"two stages for each mesh"});
}

TEST_CASE("a schedule prints as a timeline with its idle share") {
  CHECK(one_f_one_b(2, 2, 2).timeline() ==
        "mesh 0  F0 F1 ......B0--- ...B1--- \n"
        "mesh 1  ...F0 B0--- F1 B1--- ......\n"
        "idle 33%\n");
  CHECK(zero_bubble(2, 2, 2).timeline() ==
        "mesh 0  F0 F1 ...I0 W0 I1 W1 \n"
        "mesh 1  ...F0 I0 F1 I1 W0 W1 \n"
        "idle 14%\n");
}

TEST_CASE("a faulty schedule is refused without running") {
  auto schedule = one_f_one_b(2, 2, 2);
  std::swap(schedule.actions[0][1], schedule.actions[0][2]);
  schedule.actions[1] = gpipe(2, 2, 2).actions[1];
  assert_throws([&] { schedule.check(); },
                {"deadlock", "mesh 0 waits to run the backward of micro-batch 0 on stage 0"});
  schedule.actions[1].pop_back();
  assert_throws([&] { schedule.check(); }, {"backward of micro-batch 1 on stage 1 runs 0 times"});
  schedule.actions[1].push_back(schedule.actions[0][0]);
  assert_throws([&] { schedule.check(); }, {"mesh 1 cannot run"});
}

TEST_CASE("a schedule is checked against its own placement and kinds of action") {
  auto schedule = v_shaped(2, 4, 1);
  CHECK(schedule.timeline() ==
        "mesh 0  F0s0 ..........F0s3 B0s3----- ....................B0s0----- \n"
        "mesh 1  .....F0s1 F0s2 ...............B0s2----- B0s1----- ..........\n"
        "idle 50%\n");
  const auto refuses = [&](const std::vector<int64_t>& placement, const std::string& cause) {
    schedule.placement = placement;
    assert_throws([&] { schedule.check(); }, {cause});
  };
  refuses({}, "mesh 0 cannot run the forward of micro-batch 0 on stage 3");
  refuses({0, 1}, "each of 4 stages");
  refuses({0, 1, 1, 2}, "stage 3 is placed on mesh 2");

  CHECK(forward_only(4, 4, 5).idle_share() == doctest::Approx(3.0 / 8));
  schedule = gpipe(2, 2, 2);
  schedule.kinds = {Schedule::Action::Kind::Forward};
  refuses({}, "cannot run the backward");
  schedule.kinds = {Schedule::Action::Kind::Backward};
  refuses({}, "needs forward too");
  schedule.kinds = {Schedule::Action::Kind::Forward, Schedule::Action::Kind::BackwardInput};
  refuses({}, "both of its halves");
}

/// Runs the meshes' tasks as NCCL may: an exchange holds up each of its meshes until both are at
/// it. Returns how many exchanges went both ways.
int64_t run_with_blocking_exchanges(const Schedule& schedule, bool trains) {
  using detail::Exchange;
  const int64_t meshes = std::ssize(schedule.actions);
  std::vector<std::deque<detail::Task>> left;
  for (int64_t mesh = 0; mesh < meshes; ++mesh) {
    const auto tasks = detail::tasks_of(schedule, mesh, trains);
    left.emplace_back(tasks.begin(), tasks.end());
  }
  // The results on their way from one mesh to another, and those that have arrived.
  using Result = std::tuple<Schedule::Action::Kind, int64_t, int64_t>;
  std::map<std::pair<int64_t, int64_t>, std::deque<Result>> unsent;
  std::set<Result> arrived;
  const auto deliver = [&](int64_t from, int64_t to, int64_t count) {
    for (auto& queue = unsent[{from, to}]; count-- > 0; queue.pop_front()) {
      arrived.insert(queue.at(0));
    }
  };
  const auto run = [&](int64_t mesh, const Schedule::Action& action) {
    const auto [kind, stage, part] = action;
    if (kind == Schedule::Action::Kind::BackwardWeight) {
      return;
    }
    const int64_t step = kind == Schedule::Action::Kind::Forward ? 1 : -1;
    const auto is_remote = [&](int64_t other) {
      return other >= 0 && other < schedule.stages && schedule.mesh_of(other) != mesh;
    };
    REQUIRE((!is_remote(stage - step) || arrived.erase({kind, stage - step, part}) == 1));
    if (is_remote(stage + step)) {
      unsent[{mesh, schedule.mesh_of(stage + step)}].emplace_back(kind, stage, part);
    }
  };
  int64_t crossings = 0;
  for (bool moved = true; std::exchange(moved, false);) {
    for (int64_t mesh = 0; mesh < meshes; ++mesh) {
      if (left[mesh].empty()) {
        continue;
      }
      if (const auto* own = std::get_if<Exchange>(&left[mesh].front())) {
        auto& peer = left[own->peer];
        const auto* other = peer.empty() ? nullptr : std::get_if<Exchange>(&peer.front());
        if (other == nullptr || other->peer != mesh) {
          continue;
        }
        REQUIRE((own->sends == other->receives && own->receives == other->sends));
        deliver(mesh, own->peer, own->sends);
        deliver(own->peer, mesh, own->receives);
        crossings += own->sends > 0 && own->receives > 0 ? 1 : 0;
        peer.pop_front();
      } else {
        run(mesh, std::get<Schedule::Action>(left[mesh].front()));
      }
      left[mesh].pop_front();
      moved = true;
    }
  }
  CHECK(std::ranges::all_of(left, [](const auto& tasks) { return tasks.empty(); }));
  return crossings;
}

TEST_CASE("sends that block cannot deadlock a schedule, and those that cross go together") {
  for (int64_t meshes = 1; meshes <= 4; ++meshes) {
    for (int64_t parts = 0; parts <= 9; ++parts) {
      INFO(meshes, " meshes, ", parts, " micro-batches");
      for (const auto& schedule :
           {gpipe(meshes, meshes, parts), one_f_one_b(meshes, meshes, parts),
            one_f_one_b(meshes, 3 * meshes, parts), v_shaped(meshes, 2 * meshes, parts),
            zero_bubble(meshes, meshes, parts), zero_bubble(meshes, 2 * meshes, parts),
            zero_bubble_v(meshes, 2 * meshes, parts)}) {
        run_with_blocking_exchanges(schedule, /*trains=*/true);
        run_with_blocking_exchanges(schedule, /*trains=*/false);
      }
    }
  }
  // Once 1F1B is under way, each activation crosses a gradient.
  CHECK(run_with_blocking_exchanges(one_f_one_b(2, 2, 8), /*trains=*/true) == 6);
}

}  // namespace
}  // namespace tessera::testing
