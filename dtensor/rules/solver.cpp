#include <tessera/dtensor/rules/solver.h>

namespace tessera::detail {
namespace {

/// Costs are in bytes moved. Starting a collective costs about as much as this many.
constexpr double kLatency = 4096;
constexpr double kWeightPenalty = 1e6;

/// One way to run the op on one axis.
struct Choice {
  AxisStates inputs;
  AxisStates outputs;
  double extra_cost = 0;
};

std::optional<AxisState> cut_by(const Labels& labels, int id, const Owners& owners) {
  const auto found = std::ranges::find(labels, id, &Label::id);
  if (found == labels.end()) {
    return std::nullopt;
  }
  return AxisState::cut(found - labels.begin(), owners.merged(1, found->scale));
}

struct LabelCut {
  int id;
  Owners owners;
  bool operator==(const LabelCut&) const = default;
};

std::optional<Choice> cut_label(const Signature& signature, const LabelCut& cut) {
  const auto& [id, owners] = cut;
  Choice choice;
  bool reduces = false;
  for (const auto& output : signature.outputs) {
    auto state = cut_by(output.labels, id, owners);
    if (!state && std::ranges::count(output.independent_of, id) == 0) {
      state = AxisState::partial(signature.reduction);
      reduces = true;
    }
    choice.outputs.push_back(state.value_or(AxisState{}));
  }
  for (const auto& input : signature.inputs) {
    auto state = cut_by(input.labels, id, owners);
    if (!state && input.is_addend && reduces) {
      state = AxisState::partial();
    }
    if (!state && input.is_mutated) {
      return std::nullopt;
    }
    choice.inputs.push_back(state.value_or(AxisState{}));
  }
  return choice;
}

/// An operand that one rank holds whole can count as sharded along any dim, such as its batch. This
/// picks a label that every result keeps.
std::optional<LabelCut> on_one_rank(const Signature& signature, const Labels& labels,
                                    int64_t holder) {
  for (const Label label : labels) {
    const auto keeps_it = [&](const Signature::Output& output) {
      return std::ranges::count(output.labels, label.id, &Label::id) > 0;
    };
    if (label.id >= 0 && std::ranges::all_of(signature.outputs, keeps_it)) {
      return LabelCut{label.id, Owners({{signature.label_sizes.at(label.id), holder}})};
    }
  }
  return std::nullopt;
}

/// The sharding of a label under which this operand need not move.
std::optional<LabelCut> cut_for(const Signature& signature, const Labels& labels,
                                const AxisState& state) {
  const Label label = state.is_cut() ? labels[state.dim] : Label{};
  if (label.id < 0) {
    const auto holder = state.owners.sole_owner();
    return holder ? on_one_rank(signature, labels, *holder) : std::nullopt;
  }
  auto owners = label.scale == 1
                    ? state.owners
                    : state.owners.factor(signature.label_sizes.at(label.id), label.scale);
  return owners ? std::optional(LabelCut{label.id, std::move(*owners)}) : std::nullopt;
}

/// Notes the value, and says whether it is new.
template <typename Value>
bool is_new(std::vector<Value>& seen, const Value& value) {
  if (std::ranges::find(seen, value) != seen.end()) {
    return false;
  }
  seen.push_back(value);
  return true;
}

/// Lets the Partial input `source` through the op, with the others of its linear group.
std::optional<Choice> keep_partial(const Signature& signature, const AxisStates& states,
                                   const std::vector<size_t>& group, size_t source) {
  const bool is_lone_copy = signature.copies && states.size() == 1;
  if (!is_lone_copy && !states[source].is_additive()) {
    return std::nullopt;
  }
  Choice choice{AxisStates(states.size()), AxisStates(signature.outputs.size(), states[source])};
  for (const size_t member : group) {
    const auto& input = signature.inputs[member];
    if (!is_lone_copy && !input.is_summable) {
      return std::nullopt;
    }
    choice.inputs[member] = states[source];
    // A bias joins the sum for free. A residual would stay Partial and be reduced at every use.
    if (states[member].is_replicated() && !input.is_addend &&
        input.numel >= signature.inputs[source].numel) {
      choice.extra_cost += 3.0 * static_cast<double>(input.bytes) + kLatency;
    }
  }
  for (size_t index = 0; index < states.size(); ++index) {
    if (signature.inputs[index].is_mutated && !choice.inputs[index].is_partial()) {
      return std::nullopt;
    }
  }
  return choice;
}

/// The ways to run the op on one axis, in order of preference among equal costs. Operands that are
/// sharded alike share one choice, or a `stack` of n tensors would take n * n steps to solve.
std::vector<Choice> choices_for(const Signature& signature, const AxisStates& states) {
  std::vector<Choice> choices;
  const auto add = [&](std::optional<Choice> choice) {
    if (choice) {
      choices.push_back(std::move(*choice));
    }
  };
  if (signature.carry) {
    if (auto outputs = signature.carry(states)) {
      add(Choice{states, std::move(*outputs)});
    }
  }
  std::vector<LabelCut> cuts;
  for (size_t index = 0; index < states.size(); ++index) {
    if (const auto cut = cut_for(signature, signature.inputs[index].labels, states[index]);
        cut && is_new(cuts, *cut)) {
      add(cut_label(signature, *cut));
    }
  }
  for (const auto& group : signature.linear) {
    std::vector<std::pair<ReduceOp, int64_t>> sources;
    for (const size_t source : group) {
      if (states[source].is_partial() &&
          is_new(sources, {states[source].op, signature.inputs[source].numel})) {
        add(keep_partial(signature, states, group, source));
      }
    }
  }
  add(Choice{AxisStates(states.size()), AxisStates(signature.outputs.size())});
  return choices;
}

double move_cost(const AxisState& from, const AxisState& to, double bytes) {
  if (from == to || from.is_replicated() || from.has_same_holder(to)) {
    return 0;
  }
  // A tensor that one rank holds whole becomes a Partial sum for free: the others hold zeros.
  if (from.owners.sole_owner() && to == AxisState::partial()) {
    return 0;
  }
  if (from.is_partial()) {
    return kLatency + (to.is_cut() ? bytes : 2 * bytes);
  }
  // Padding a shard into a Partial sends nothing now, but the whole tensor must be reduced later.
  return kLatency + (to.is_cut() ? bytes / 2 : to.is_partial() ? 3 * bytes : bytes);
}

double cost_of(const Choice& choice, const Signature& signature, const AxisStates& states,
               const std::vector<bool>& is_weight) {
  double cost = choice.extra_cost;
  for (size_t index = 0; index < states.size(); ++index) {
    if (const auto& input = signature.inputs[index]; !input.is_shape_only) {
      cost += move_cost(states[index], choice.inputs[index], static_cast<double>(input.bytes)) *
              (is_weight[index] && states[index].is_cut() ? kWeightPenalty : 1);
    }
  }
  // A choice that is free now always wins. The others also pay for reducing Partial results later.
  for (size_t index = 0; cost > 0 && index < choice.outputs.size(); ++index) {
    if (choice.outputs[index].is_partial()) {
      double bytes = sizeof(float);
      for (const auto& label : signature.outputs[index].labels) {
        const auto size = signature.label_sizes.find(label.id);
        bytes *= size == signature.label_sizes.end() ? 1 : static_cast<double>(size->second);
      }
      cost += move_cost(choice.outputs[index], {}, bytes);
    }
  }
  return cost;
}

}  // namespace

Solution solve(const Signature& signature, std::span<const Layout> layouts,
               const std::vector<bool>& is_weight) {
  const size_t axes = layouts.front().axes.size();
  Solution solution{{layouts.begin(), layouts.end()},
                    std::vector(signature.outputs.size(), AxisStates(axes))};
  const size_t target = std::ranges::find(signature.inputs, true, &Signature::Input::is_mutated) -
                        signature.inputs.begin();
  for (size_t axis = 0; axis < axes; ++axis) {
    AxisStates states;
    for (const auto& layout : layouts) {
      states.push_back(layout.axes[axis]);
    }
    if (std::ranges::all_of(states, &AxisState::is_replicated)) {
      continue;
    }
    auto choices = choices_for(signature, states);
    auto& best = *std::ranges::min_element(choices, {}, [&](const Choice& choice) {
      const bool moves_target = target < states.size() && choice.inputs[target] != states[target];
      return std::pair(moves_target, cost_of(choice, signature, states, is_weight));
    });
    for (size_t index = 0; index < states.size(); ++index) {
      solution.inputs[index].axes[axis] = std::move(best.inputs[index]);
    }
    for (size_t index = 0; index < best.outputs.size(); ++index) {
      solution.outputs[index][axis] = std::move(best.outputs[index]);
    }
  }
  return solution;
}

}  // namespace tessera::detail
