#include <tessera/models/exported/language_model.h>
#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/run/export_checks.h>

namespace tessera::detail {
namespace {

void check_takes_batch(const ExportedLanguageModel& model, const TrainOptions& options,
                       int64_t rows, std::string_view purpose) {
  // Unequal pipelines divide a batch in their own way, and their first step shows a misfit.
  if (rows == 0 || !options.stages.tp.empty()) {
    return;
  }
  const int64_t parts = std::min(options.micro_batches, rows);
  for (const int64_t part : {rows / parts, (rows + parts - 1) / parts}) {
    const auto misfit = failure_of([&] { model.check_takes(part, options.sequence_length); });
    TESSERA_CHECK(misfit.empty(), "{} has {} sequences of {} tokens{}. {}", purpose, rows,
                  options.sequence_length,
                  parts > 1 ? fmt::format(", in {} micro-batches", parts) : "", misfit);
  }
}

}  // namespace

void check_export_trains(models::LanguageModelImpl& model, const TrainOptions& options,
                         const RunInputs& inputs, int64_t step, int64_t position) {
  auto* exported = dynamic_cast<ExportedLanguageModel*>(&model);
  if (exported != nullptr && step < options.steps) {
    const int64_t last = position + (options.steps - step - 1) * options.batch;
    check_takes_batch(*exported, options, rows_at(position, inputs.data, options), "a step");
    check_takes_batch(*exported, options, rows_at(last, inputs.data, options), "the last step");
    exported->check_is_causal(options.sequence_length);
  }
  if (inputs.eval_data) {
    check_export_evaluates(model, options, *inputs.eval_data);
  }
}

void check_export_evaluates(models::LanguageModelImpl& model, const TrainOptions& options,
                            const TokenData& data) {
  if (auto* exported = dynamic_cast<ExportedLanguageModel*>(&model)) {
    const int64_t rows = eval_sequences(data, options);
    exported->check_can_evaluate();
    check_takes_batch(*exported, options, std::min(rows, options.batch),
                      "a batch of the evaluation");
    check_takes_batch(*exported, options, rows % options.batch, "the evaluation's last batch");
    exported->check_is_causal(options.sequence_length);
  }
}

}  // namespace tessera::detail
