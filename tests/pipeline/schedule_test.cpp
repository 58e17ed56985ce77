#include "support/common.h"

namespace tessera::testing {
namespace {

int64_t most_in_flight(const std::vector<Schedule::Action>& actions) {
  int64_t now = 0;
  int64_t most = 0;
  for (const auto& action : actions) {
    most = std::max(most, now += action.kind == Schedule::Action::Kind::Forward ? 1 : -1);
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

TEST_CASE("a schedule prints as a timeline with its idle share") {
  CHECK(one_f_one_b(2, 2, 2).timeline() ==
        "mesh 0  F0 F1 ......B0--- ...B1--- \n"
        "mesh 1  ...F0 B0--- F1 B1--- ......\n"
        "idle 33%\n");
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

}  // namespace
}  // namespace tessera::testing
