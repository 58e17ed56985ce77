#include <algorithm>
#include <optional>

#include <fmt/ranges.h>

#include <tessera/pipeline/schedule.h>
#include <tessera/runtime/support/error.h>

namespace tessera {
namespace {

using Action = Schedule::Action;
using Pass = Action::Kind;

double usual_time(const Action& action) {
  return action.kind == Pass::Forward ? 1 : 2;
}

std::string action_text(const Action& action) {
  return fmt::format("{} of micro-batch {} on stage {}",
                     action.kind == Pass::Forward ? "forward" : "backward", action.micro_batch,
                     action.stage);
}

/// Runs a schedule on a clock, and so finds when each action ends, or that one never starts.
class Simulation {
 public:
  explicit Simulation(const Schedule& schedule)
      : schedule_(schedule), clocks_(schedule.actions.size()), next_(schedule.actions.size()) {
    check_complete();
    ends_.resize(2 * schedule.stages * schedule.micro_batches);
    for (bool moved = true; moved;) {
      moved = false;
      for (size_t mesh = 0; mesh < next_.size(); ++mesh) {
        moved = advance(mesh) || moved;
      }
    }
    std::vector<std::string> stuck;
    for (size_t mesh = 0; mesh < next_.size(); ++mesh) {
      if (const auto& actions = schedule.actions[mesh]; next_[mesh] < actions.size()) {
        stuck.push_back(
            fmt::format("mesh {} waits to run the {}", mesh, action_text(actions[next_[mesh]])));
      }
    }
    TESSERA_CHECK(stuck.empty(), "Schedule: it would deadlock: {}.", fmt::join(stuck, "; "));
  }

  double total() const { return std::ranges::max(clocks_); }
  double end_of(const Action& action) const { return ends_[index_of(action)].value_or(0); }

 private:
  size_t index_of(const Action& action) const {
    return 2 * (action.stage * schedule_.micro_batches + action.micro_batch) +
           (action.kind == Pass::Forward ? 0 : 1);
  }

  void check_complete() const {
    const auto meshes = std::ssize(schedule_.actions);
    TESSERA_CHECK(meshes > 0 && schedule_.stages > 0 && schedule_.micro_batches >= 0,
                  "Schedule: it needs a mesh and a stage.");
    std::vector<int> runs(2 * schedule_.stages * schedule_.micro_batches);
    for (int64_t mesh = 0; mesh < meshes; ++mesh) {
      for (const auto& action : schedule_.actions[mesh]) {
        TESSERA_CHECK(action.stage >= 0 && action.stage < schedule_.stages &&
                          action.stage % meshes == mesh && action.micro_batch >= 0 &&
                          action.micro_batch < schedule_.micro_batches,
                      "Schedule: mesh {} cannot run the {}.", mesh, action_text(action));
        ++runs[index_of(action)];
      }
    }
    for (int64_t index = 0; index < std::ssize(runs); ++index) {
      TESSERA_CHECK(
          runs[index] == 1, "Schedule: the {} runs {} times, not once.",
          action_text({index % 2 == 0 ? Pass::Forward : Pass::Backward,
                       index / 2 / schedule_.micro_batches, index / 2 % schedule_.micro_batches}),
          runs[index]);
    }
  }

  std::optional<double> input_time(Action action) const {
    if (action.kind == Pass::Forward) {
      if (action.stage-- == 0) {
        return 0;
      }
    } else if (action.stage + 1 < schedule_.stages) {
      ++action.stage;
    } else {
      action.kind = Pass::Forward;
    }
    return ends_[index_of(action)];
  }

  bool advance(size_t mesh) {
    const size_t before = next_[mesh];
    for (const auto& actions = schedule_.actions[mesh]; next_[mesh] < actions.size();
         ++next_[mesh]) {
      const auto& action = actions[next_[mesh]];
      const auto ready = input_time(action);
      if (!ready) {
        break;
      }
      ends_[index_of(action)] = clocks_[mesh] =
          std::max(clocks_[mesh], *ready) + usual_time(action);
    }
    return next_[mesh] != before;
  }

  const Schedule& schedule_;
  std::vector<double> clocks_;
  std::vector<size_t> next_;
  std::vector<std::optional<double>> ends_;
};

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

void Schedule::check() const {
  const Simulation runs_to_its_end(*this);
}

double Schedule::idle_share() const {
  const double spent = Simulation(*this).total() * static_cast<double>(actions.size());
  return spent > 0 ? 1 - static_cast<double>(3 * stages * micro_batches) / spent : 0;
}

std::string Schedule::timeline() const {
  const Simulation simulation(*this);
  const auto label = [&](const Action& action) {
    return fmt::format("{}{}{}", action.kind == Pass::Forward ? 'F' : 'B', action.micro_batch,
                       stages > std::ssize(actions) ? fmt::format("s{}", action.stage) : "");
  };
  const auto cell =
      static_cast<double>(label({Pass::Forward, stages - 1, micro_batches - 1}).size() + 1);
  std::string text;
  for (size_t mesh = 0; mesh < actions.size(); ++mesh) {
    std::string line(std::llround(simulation.total() * cell), '.');
    for (const auto& action : actions[mesh]) {
      const auto width = std::llround(usual_time(action) * cell);
      line.replace(std::llround(simulation.end_of(action) * cell) - width, width,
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
