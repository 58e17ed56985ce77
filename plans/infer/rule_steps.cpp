#include <tessera/plans/infer/rule_steps.h>

namespace tessera::detail {

RuleStep::RuleStep(const ModuleTrace& trace, const TracedOp& op, const ValueStates& states) {
  std::vector<Layout> layouts;
  for (const ValueId operand : op.operands) {
    const auto found = states.find(operand);
    given.push_back(found != states.end() ? found->second : AxisState());
    layouts.push_back({trace.values[operand].sizes, {given.back()}});
  }
  if (!op.entry->rule || layouts.empty()) {
    return;
  }
  auto arguments = op.arguments;
  BoundCall call(op.entry->op, arguments, layouts);
  call.sums_in_own_dtype = true;
  const auto rule = op.entry->rule(call);
  signature.emplace(RuleData::of(rule), call);
  if (signature->composite) {
    return;
  }
  auto solution = solve(*signature, layouts, std::vector<bool>(layouts.size()));
  for (auto& layout : solution.inputs) {
    needed.push_back(std::move(layout.axes[0]));
  }
  for (auto& axes : solution.outputs) {
    results.push_back(std::move(axes[0]));
  }
  results.resize(op.results.size());
}

bool RuleStep::is_local() const {
  for (size_t index = 0; index < needed.size(); ++index) {
    if (given[index].is_cut() && given[index] != needed[index] &&
        !signature.value().inputs[index].is_shape_only) {
      return false;
    }
  }
  return !needed.empty();
}

std::optional<ShardOptions> options_for(const Owners& owners, int64_t parts) {
  const auto& runs = owners.pattern();
  if (runs.empty()) {
    return std::nullopt;
  }
  const ShardOptions options{.blocks = std::ssize(runs) * owners.repeats() / parts,
                             .unit = runs.back().length,
                             .first_block = runs.front().length / runs.back().length};
  const bool fits =
      options.blocks > 0 && options.first_block > 0 &&
      owners.size() == (options.blocks - 1 + options.first_block) * options.unit * parts &&
      Owners::chunked(owners.size(), parts, options) == owners;
  return fits ? std::optional(options) : std::nullopt;
}

}  // namespace tessera::detail
