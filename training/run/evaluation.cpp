#include <tessera/runtime/random.h>
#include <tessera/training/data/prepare.h>
#include <tessera/training/run/export_checks.h>
#include <tessera/training/run/learner.h>
#include <tessera/training/run/run_inputs.h>
#include <tessera/training/trainer.h>

namespace tessera {

Evaluation evaluate(const World& world, const TrainOptions& given) {
  using namespace detail;
  const auto options = completed(given);
  check_options(options);
  const auto data = open_whole(options.data, options).data;
  if (world.rank() == 0) {
    note_skipped_files(options.data);
  }
  manual_seed(options.seed);
  Learner learner(world, options);
  check_export_evaluates(*learner.pipelined.model, options, data);
  Evaluation result;
  for (int64_t first = 0; first < eval_sequences(data, options); first += options.batch) {
    const auto batch = eval_batch(data, options, first);
    result.loss += learner.total_loss(batch);
    result.tokens += count_targets(batch);
  }
  result.loss /= static_cast<double>(result.tokens);
  return result;
}

}  // namespace tessera
