#include <tessera/runtime/support/error.h>
#include <tessera/training/checkpoint/checkpoint_folder.h>
#include <tessera/training/run/ending.h>

namespace tessera::detail {
namespace {

std::string describe_checkpoint(const Ending& ending, const TrainOptions& options) {
  const auto folder = ending.checkpoints.string();
  const auto saved = fmt::format("Step {} is saved in {}", ending.saved_step, folder);
  const auto flag = ending.checkpoints == options.checkpoint ? "" : " with --checkpoint " + folder;
  if (!ending.has_diverged) {
    return fmt::format("{}, and the run can go on from it{}.", saved, flag);
  }
  const auto earlier = newest_step(ending.checkpoints, /*before=*/ending.saved_step);
  if (!earlier) {
    return fmt::format("{}, but may be ruined too. Go on from it{}, or remove it to start again.",
                       saved, flag);
  }
  return fmt::format("{}, but may be ruined too. To go on from step {}, move {} away.", saved,
                     *earlier, step_folder(ending.checkpoints, ending.saved_step).string());
}

}  // namespace

std::string describe_ending(const Ending& ending, const TrainOptions& options) {
  auto text = fmt::format("It stopped after step {} of {}", ending.step, options.steps);
  if (!options.export_folder.empty()) {
    text += ending.is_exported ? ", and exported to " + options.export_folder.string()
                               : ", with no export";
  }
  if (ending.saved_step > 0) {
    return text + ". " + describe_checkpoint(ending, options);
  }
  if (ending.is_exported) {
    return text + ".";
  }
  return text + (options.checkpoint.empty() ? ". Without --checkpoint, nothing was saved."
                                            : ". Nothing was saved.");
}

}  // namespace tessera::detail
