#include <algorithm>

#include <fmt/ranges.h>

#include <tessera/pipeline/schedule.h>
#include <tessera/pipeline/schedule_clock.h>
#include <tessera/runtime/support/error.h>

namespace tessera {
namespace {

using Action = Schedule::Action;
using Pass = Action::Kind;

/// Micro-batches go through a mesh's stages in `rounds` groups. Each mesh runs `warm_up(mesh)`
/// forward passes, and then alternates.
Schedule alternating(int64_t meshes, int64_t stages, int64_t micro_batches, int64_t rounds,
                     const std::function<int64_t(int64_t)>& warm_up) {
  Schedule schedule{stages, micro_batches};
  for (int64_t mesh = 0; mesh < meshes; ++mesh) {
    std::vector<Action> forwards;
    std::vector<Action> backwards;
    for (int64_t round = 0; round < rounds; ++round) {
      for (int64_t offset = 0; offset < stages; offset += meshes) {
        for (int64_t part = micro_batches * round / rounds;
             part < micro_batches * (round + 1) / rounds; ++part) {
          forwards.push_back({Pass::Forward, offset + mesh, part});
          backwards.push_back({Pass::Backward, stages - meshes - offset + mesh, part});
        }
      }
    }
    auto& actions = schedule.actions.emplace_back();
    const int64_t passes = std::ssize(forwards);
    const int64_t lead = std::min(warm_up(mesh), passes);
    for (int64_t turn = 0; turn < passes + lead; ++turn) {
      if (turn < passes) {
        actions.push_back(forwards[turn]);
      }
      if (turn >= lead) {
        actions.push_back(backwards[turn - lead]);
      }
    }
  }
  return schedule;
}

void check_counts(int64_t meshes, int64_t stages, int64_t micro_batches) {
  TESSERA_CHECK(meshes > 0 && stages > 0 && stages % meshes == 0 && micro_batches >= 0,
                "Schedule: {} stages cannot be dealt to {} meshes for {} micro-batches.", stages,
                meshes, micro_batches);
}

}  // namespace

int64_t Schedule::mesh_of(int64_t stage) const {
  TESSERA_CHECK(stage >= 0 && stage < stages && !actions.empty(),
                "Schedule: it has {} stages on {} meshes, and so no stage {}.", stages,
                actions.size(), stage);
  TESSERA_CHECK(placement.empty() || std::ssize(placement) == stages,
                "Schedule: the placement {} must name a mesh for each of {} stages.", placement,
                stages);
  const int64_t mesh = placement.empty() ? stage % std::ssize(actions) : placement[stage];
  TESSERA_CHECK(mesh >= 0 && mesh < std::ssize(actions),
                "Schedule: stage {} is placed on mesh {}, but the meshes are 0 to {}.", stage, mesh,
                actions.size() - 1);
  return mesh;
}

void Schedule::check() const {
  const detail::ScheduleClock runs_to_its_end(*this);
}

double Schedule::idle_share() const {
  const double spent = detail::ScheduleClock(*this).total() * static_cast<double>(actions.size());
  double busy = 0;
  for (const auto kind : kinds) {
    busy += detail::traits_of(kind).usual_time * static_cast<double>(stages * micro_batches);
  }
  return spent > 0 ? 1 - busy / spent : 0;
}

std::string Schedule::timeline() const {
  const detail::ScheduleClock clock(*this);
  const auto label = [&](const Action& action) {
    return fmt::format("{}{}{}", detail::traits_of(action.kind).letter, action.micro_batch,
                       stages > std::ssize(actions) ? fmt::format("s{}", action.stage) : "");
  };
  const auto cell =
      static_cast<double>(label({Pass::Forward, stages - 1, micro_batches - 1}).size() + 1);
  std::string text;
  for (size_t mesh = 0; mesh < actions.size(); ++mesh) {
    std::string line(std::llround(clock.total() * cell), '.');
    for (const auto& action : actions[mesh]) {
      const auto width = std::llround(detail::traits_of(action.kind).usual_time * cell);
      line.replace(std::llround(clock.end_of(action) * cell) - width, width,
                   fmt::format("{:-<{}} ", label(action), width - 1));
    }
    text += fmt::format("mesh {:<3}{}\n", mesh, line);
  }
  return text + fmt::format("idle {:.0f}%\n", 100 * idle_share());
}

Schedule gpipe(int64_t meshes, int64_t stages, int64_t micro_batches) {
  check_counts(meshes, stages, micro_batches);
  return alternating(meshes, stages, micro_batches, 1, [](int64_t /*mesh*/) { return INT64_MAX; });
}

Schedule one_f_one_b(int64_t meshes, int64_t stages, int64_t micro_batches) {
  check_counts(meshes, stages, micro_batches);
  const int64_t rounds = std::max<int64_t>(micro_batches / meshes, 1);
  const int64_t largest_round = (micro_batches + rounds - 1) / rounds;
  return alternating(meshes, stages, micro_batches, rounds, [&](int64_t mesh) {
    const int64_t later = meshes - 1 - mesh;
    return stages == meshes ? later : 2 * later + (stages / meshes - 1) * largest_round;
  });
}

}  // namespace tessera
