#include <numeric>

#include <tessera/models/exported/program.h>
#include <tessera/runtime/support/error.h>

// A graph shows only the branch that Python took at the export. Eval mode is known for dropout and
// batch norms. Any other draw or write to a buffer may be one that Python skips there.
namespace tessera::detail::pt2 {
namespace {

bool is_batch_statistic(const ProgramTensor& tensor) {
  const std::string_view name = tensor.names[0];
  const auto last = name.substr(name.rfind('.') + 1);
  return last == "running_mean" || last == "running_var" || last == "num_batches_tracked";
}

std::string describe_write(const ProgramTensor& tensor) {
  return fmt::format("writes to {}", tensor.names[0]);
}

void note_flags(Step& step, bool is_random) {
  const auto& schema = step.op.value().schema();
  const auto statistics = schema.argumentIndexWithName("running_mean");
  const bool has_statistics =
      statistics && step.arguments[*statistics].form == StepArgument::Form::InSlot;
  for (size_t index = 0; index < step.arguments.size(); ++index) {
    const auto& name = schema.arguments()[index].name();
    if (name == "train" || (has_statistics && name == "use_input_stats") ||
        ((has_statistics || is_random) && name == "training")) {
      step.when_evaluating.emplace_back(index, false);
    } else if (name == "dropout_p") {
      step.when_evaluating.emplace_back(index, 0.0);
    }
  }
}

/// `owners` has, for each slot, the slot whose memory it views.
void note_writes(Step& step, const Program& program, std::vector<Slot>& owners) {
  const auto& schema = step.op.value().schema();
  for (size_t index = 0; index < step.arguments.size(); ++index) {
    const auto* alias = schema.arguments()[index].alias_info();
    if (alias == nullptr) {
      continue;
    }
    for_each_slot({step.arguments[index]}, [&](Slot slot) {
      const Slot owner = owners[slot];
      if (std::ranges::any_of(schema.returns(), &c10::Argument::alias_info)) {
        for (const auto& result : step.results) {
          if (result) {
            owners[*result] = owner;
          }
        }
      }
      if (!alias->isWrite() || owner >= program.tensors.size()) {
        return;
      }
      const auto& tensor = program.tensors[owner];
      if (!is_batch_statistic(tensor)) {
        step.evaluation_obstacle = describe_write(tensor);
      } else if (step.when_evaluating.empty()) {
        step.statistic = index;
      }
    });
  }
}

}  // namespace

void prepare_evaluation(Program& program) {
  std::vector<Slot> owners(program.slots.size());
  std::iota(owners.begin(), owners.end(), 0);
  for (auto& step : program.steps) {
    if (!step.op) {
      continue;
    }
    const bool is_random = step.op->hasTag(at::Tag::nondeterministic_seeded);
    note_flags(step, is_random);
    if (is_random && step.when_evaluating.empty()) {
      step.evaluation_obstacle =
          fmt::format("draws random values with {}", step.op->schema().name());
    }
    note_writes(step, program, owners);
    if (program.evaluation_obstacle.empty()) {
      program.evaluation_obstacle = step.evaluation_obstacle;
    }
  }
  for (const auto& [target, value] : program.updates) {
    if (target < program.tensors.size() && !is_batch_statistic(program.tensors[target])) {
      program.evaluation_obstacle = describe_write(program.tensors[target]);
    }
  }
}

void check_can_evaluate(const Program& program, const std::string& obstacle) {
  TESSERA_CHECK(obstacle.empty(),
                "{} cannot be evaluated: its graph {}, and an export does not tell whether Python "
                "does that in eval mode. To evaluate it, export it again after model.eval(). In "
                "C++, train mode runs the graph just as it was exported.",
                program.modules[0].type, obstacle);
}

}  // namespace tessera::detail::pt2
