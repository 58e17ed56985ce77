#pragma once

#include <array>
#include <optional>
#include <string_view>

#include <tessera/pipeline/schedule.h>

// The properties of each kind of action, for checking a schedule, printing its timeline and
// ordering its sends.
namespace tessera::detail {

struct KindTraits {
  std::string_view name;
  /// Stands for this kind in a timeline.
  char letter;
  /// In units of a forward pass.
  double usual_time;
  /// Its result goes to the same kind of action this many stages on. Zero if it sends nothing.
  int64_t direction;
  bool is_only_for_training;
  /// The action that the same stage must have run on the micro-batch before this one.
  std::optional<Schedule::Action::Kind> follows;
};

/// In the order of `Schedule::Action::Kind`.
inline constexpr std::array kActionKinds{
    KindTraits{.name = "forward", .letter = 'F', .usual_time = 1, .direction = 1},
    KindTraits{.name = "backward",
               .letter = 'B',
               .usual_time = 2,
               .direction = -1,
               .is_only_for_training = true,
               .follows = Schedule::Action::Kind::Forward},
    KindTraits{.name = "input half of backward",
               .letter = 'I',
               .usual_time = 1,
               .direction = -1,
               .is_only_for_training = true,
               .follows = Schedule::Action::Kind::Forward},
    KindTraits{.name = "weight half of backward",
               .letter = 'W',
               .usual_time = 1,
               .direction = 0,
               .is_only_for_training = true,
               .follows = Schedule::Action::Kind::BackwardInput}};

inline const KindTraits& traits_of(Schedule::Action::Kind kind) {
  return kActionKinds.at(static_cast<size_t>(kind));
}

/// Numbers the actions of a step, from 0.
inline int64_t index_of(const Schedule::Action& action, int64_t micro_batches) {
  return (action.stage * micro_batches + action.micro_batch) * std::ssize(kActionKinds) +
         static_cast<int64_t>(action.kind);
}

/// The same action `distance` stages on, if that is another stage of the pipeline.
inline std::optional<Schedule::Action> shifted_by(Schedule::Action action, int64_t distance,
                                                  int64_t stages) {
  action.stage += distance;
  return distance != 0 && action.stage >= 0 && action.stage < stages ? std::optional(action)
                                                                     : std::nullopt;
}

/// The action of another stage whose result `action` takes.
inline std::optional<Schedule::Action> producer_of(const Schedule::Action& action, int64_t stages) {
  return shifted_by(action, -traits_of(action.kind).direction, stages);
}

/// The action of another stage that takes the result of `action`.
inline std::optional<Schedule::Action> consumer_of(const Schedule::Action& action, int64_t stages) {
  return shifted_by(action, traits_of(action.kind).direction, stages);
}

}  // namespace tessera::detail
