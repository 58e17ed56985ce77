#include <algorithm>

#include <fmt/ranges.h>

#include <tessera/pipeline/schedule_clock.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

std::string action_text(const Schedule::Action& action) {
  return fmt::format("{} of micro-batch {} on stage {}", traits_of(action.kind).name,
                     action.micro_batch, action.stage);
}

}  // namespace

ScheduleClock::ScheduleClock(const Schedule& schedule)
    : schedule_(schedule), clocks_(schedule.actions.size()), next_(schedule.actions.size()) {
  TESSERA_CHECK(!schedule.actions.empty() && schedule.stages > 0 && schedule.micro_batches >= 0,
                "Schedule: it needs a mesh and a stage.");
  ends_.resize(kActionKinds.size() * schedule.stages * schedule.micro_batches);
  check_kinds();
  check_complete();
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

double ScheduleClock::total() const {
  return std::ranges::max(clocks_);
}

double ScheduleClock::end_of(const Schedule::Action& action) const {
  return ends_[place_of(action)].value_or(0);
}

size_t ScheduleClock::place_of(const Schedule::Action& action) const {
  return index_of(action, schedule_.micro_batches);
}

void ScheduleClock::check_kinds() const {
  const auto& kinds = schedule_.kinds;
  TESSERA_CHECK(!kinds.empty(), "Schedule: it needs a kind of action.");
  for (const auto kind : kinds) {
    const auto& traits = traits_of(kind);
    TESSERA_CHECK(std::ranges::count(kinds, kind) == 1, "Schedule: its kinds list {} twice.",
                  traits.name);
    if (traits.follows) {
      TESSERA_CHECK(std::ranges::count(kinds, *traits.follows) > 0,
                    "Schedule: its kinds list {}, which needs {} too.", traits.name,
                    traits_of(*traits.follows).name);
    }
  }
  using enum Schedule::Action::Kind;
  const auto has = [&](Schedule::Action::Kind kind) { return std::ranges::count(kinds, kind) > 0; };
  TESSERA_CHECK(!has(BackwardInput) || (has(BackwardWeight) && !has(Backward)),
                "Schedule: its kinds must list either backward or both of its halves.");
}

void ScheduleClock::check_complete() const {
  std::vector<int> runs(ends_.size());
  for (int64_t mesh = 0; mesh < std::ssize(schedule_.actions); ++mesh) {
    for (const auto& action : schedule_.actions[mesh]) {
      TESSERA_CHECK(action.stage >= 0 && action.stage < schedule_.stages &&
                        schedule_.mesh_of(action.stage) == mesh && action.micro_batch >= 0 &&
                        action.micro_batch < schedule_.micro_batches &&
                        std::ranges::count(schedule_.kinds, action.kind) > 0,
                    "Schedule: mesh {} cannot run the {}.", mesh, action_text(action));
      ++runs[place_of(action)];
    }
  }
  for (int64_t stage = 0; stage < schedule_.stages; ++stage) {
    for (int64_t micro_batch = 0; micro_batch < schedule_.micro_batches; ++micro_batch) {
      for (const auto kind : schedule_.kinds) {
        const Schedule::Action action{kind, stage, micro_batch};
        TESSERA_CHECK(runs[place_of(action)] == 1, "Schedule: the {} runs {} times, not once.",
                      action_text(action), runs[place_of(action)]);
      }
    }
  }
}

std::optional<double> ScheduleClock::input_time(const Schedule::Action& action) const {
  const auto producer = producer_of(action, schedule_.stages);
  const auto follows = traits_of(action.kind).follows;
  const auto sent = producer ? ends_[place_of(*producer)] : 0;
  const auto kept = follows ? ends_[place_of({*follows, action.stage, action.micro_batch})] : 0;
  return sent && kept ? std::max(sent, kept) : std::nullopt;
}

bool ScheduleClock::advance(size_t mesh) {
  const size_t before = next_[mesh];
  for (const auto& actions = schedule_.actions[mesh]; next_[mesh] < actions.size(); ++next_[mesh]) {
    const auto& action = actions[next_[mesh]];
    const auto ready = input_time(action);
    if (!ready) {
      break;
    }
    ends_[place_of(action)] = clocks_[mesh] =
        std::max(clocks_[mesh], *ready) + traits_of(action.kind).usual_time;
  }
  return next_[mesh] != before;
}

}  // namespace tessera::detail
