#include <algorithm>
#include <deque>

#include <tessera/pipeline/action_kinds.h>
#include <tessera/runtime/support/error.h>

namespace tessera {
namespace {

/// Runs one mesh's forward passes and input halves on a clock, and puts off each weight half until
/// the mesh would otherwise wait, or has no room for another forward pass.
struct WeightPlacer {
  using Action = Schedule::Action;

  /// `ready` is when the action's input arrives. Returns when the action ends.
  int64_t run(const Action& action, int64_t ready) {
    const bool is_forward = action.kind == Action::Kind::Forward;
    while (!pending.empty() && (clock < ready || (is_forward && held == most_held))) {
      run_weight_half();
    }
    actions.push_back(action);
    if (is_forward) {
      ++held;
    } else {
      pending.push_back({Action::Kind::BackwardWeight, action.stage, action.micro_batch});
    }
    ++taken;
    return clock = std::max(clock, ready) + 1;
  }

  void run_weight_half() {
    actions.push_back(pending.front());
    pending.pop_front();
    --held;
    ++clock;
  }

  int64_t most_held;
  /// The forward passes whose weight halves have not run yet.
  int64_t held = 0;
  int64_t clock = 0;
  /// How many actions it has been given.
  size_t taken = 0;
  std::deque<Action> pending;
  std::vector<Action> actions;
};

/// The most forward passes that any mesh holds at once, if backward frees them.
int64_t most_held_in(const Schedule& schedule) {
  int64_t most = 0;
  for (const auto& actions : schedule.actions) {
    for (int64_t held = 0; const auto& action : actions) {
      held += action.kind == Schedule::Action::Kind::Forward ? 1 : -1;
      most = std::max(most, held);
    }
  }
  return most;
}

/// Turns each backward pass into its input half, and fills the gaps with the weight halves.
Schedule with_split_backward(Schedule schedule) {
  using enum Schedule::Action::Kind;
  const int64_t parts = schedule.micro_batches;
  std::vector placers(schedule.actions.size(),
                      WeightPlacer{.most_held = std::max(schedule.stages, most_held_in(schedule))});
  // Zero for an action that has not run yet.
  std::vector<int64_t> ends(detail::kActionKinds.size() * schedule.stages * parts);
  for (bool moved = true; std::exchange(moved, false);) {
    for (size_t mesh = 0; mesh < placers.size(); ++mesh) {
      for (auto& placer = placers[mesh]; placer.taken < schedule.actions[mesh].size();) {
        auto action = schedule.actions[mesh][placer.taken];
        action.kind = action.kind == Backward ? BackwardInput : action.kind;
        const auto producer = detail::producer_of(action, schedule.stages);
        const int64_t ready = producer ? ends[detail::index_of(*producer, parts)] : 0;
        if (producer && ready == 0) {
          break;
        }
        ends[detail::index_of(action, parts)] = placer.run(action, ready);
        moved = true;
      }
    }
  }
  for (size_t mesh = 0; mesh < placers.size(); ++mesh) {
    while (!placers[mesh].pending.empty()) {
      placers[mesh].run_weight_half();
    }
    schedule.actions[mesh] = std::move(placers[mesh].actions);
  }
  schedule.kinds = {Forward, BackwardInput, BackwardWeight};
  return schedule;
}

/// The passes of one mesh of a V. Its `early` stage is on the way out, and its `late` one on the
/// way back.
std::vector<Schedule::Action> passes_in_v(int64_t mesh, int64_t meshes, int64_t micro_batches) {
  using enum Schedule::Action::Kind;
  const int64_t early = mesh;
  const int64_t late = 2 * meshes - 1 - mesh;
  // Each holds the next micro-batch for that pass.
  Schedule::Action early_forward{Forward, early, 0};
  Schedule::Action late_forward{Forward, late, 0};
  Schedule::Action late_backward{Backward, late, 0};
  Schedule::Action early_backward{Backward, early, 0};
  std::vector<Schedule::Action> actions;
  const auto repeat = [&](int64_t times, std::initializer_list<Schedule::Action*> passes) {
    for (int64_t turn = 0; turn < times; ++turn) {
      for (auto* pass : passes) {
        if (pass->micro_batch < micro_batches) {
          actions.push_back(*pass);
          ++pass->micro_batch;
        }
      }
    }
  };
  // Each phase lasts until the first micro-batch next comes by: forward on the late stage, then
  // backward on the late stage, and then backward on the early one.
  repeat(late - early, {&early_forward});
  repeat(mesh, {&late_forward, &early_forward});
  repeat(meshes - mesh, {&late_forward, &late_backward});
  repeat(micro_batches, {&early_forward, &early_backward, &late_forward, &late_backward});
  return actions;
}

}  // namespace

Schedule zero_bubble(int64_t meshes, int64_t stages, int64_t micro_batches) {
  return with_split_backward(one_f_one_b(meshes, stages, micro_batches));
}

Schedule zero_bubble_v(int64_t meshes, int64_t stages, int64_t micro_batches) {
  TESSERA_CHECK(meshes > 0 && stages == 2 * meshes && micro_batches >= 0,
                "zero_bubble_v: it needs two stages for each mesh, but has {} stages on {} meshes, "
                "for {} micro-batches.",
                stages, meshes, micro_batches);
  Schedule schedule{.stages = stages, .micro_batches = micro_batches};
  for (int64_t stage = 0; stage < stages; ++stage) {
    schedule.placement.push_back(std::min(stage, stages - 1 - stage));
  }
  for (int64_t mesh = 0; mesh < meshes; ++mesh) {
    schedule.actions.push_back(passes_in_v(mesh, meshes, micro_batches));
  }
  return with_split_backward(std::move(schedule));
}

}  // namespace tessera
