#include <tessera/models/exported/language_model.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/run/flags.h>
#include <tessera/training/run/model_source.h>
#include <tessera/training/run/stages.h>

namespace tessera::detail {

int count_moments(OptimizerKind optimizer) {
  return optimizer == OptimizerKind::Sgd ? 0 : optimizer == OptimizerKind::Muon ? 1 : 2;
}

bool has_adapters(const TrainOptions& options) {
  return options.tuning.lora || !options.tuning.adapter.empty();
}

double default_rate(const TrainOptions& options) {
  return has_adapters(options) ? 2e-4 : default_learning_rate(options.model);
}

NamedTexts settings(const TrainOptions& options) {
  const auto& schedule = options.learning_rate;
  constexpr std::array kOptimizers{"adamw", "adam", "sgd", "muon"};
  constexpr std::array kDecays{"constant", "cosine", "linear"};
  const auto& lora = options.tuning.lora;
  const auto joined = [](const auto& patterns) { return fmt::to_string(fmt::join(patterns, ",")); };
  return {{"batch", fmt::to_string(options.batch)},
          {"seq", fmt::to_string(options.sequence_length)},
          {"no-shuffle", fmt::to_string(!options.shuffle)},
          {"seed", fmt::to_string(options.seed)},
          {"optimizer", kOptimizers.at(static_cast<size_t>(options.optimizer))},
          {"lr", fmt::to_string(schedule.peak.value_or(default_rate(options)))},
          {"min-lr", fmt::to_string(schedule.floor)},
          {"beta1", fmt::to_string(options.beta1)},
          {"beta2", fmt::to_string(options.beta2)},
          {"eps", fmt::to_string(options.eps)},
          {"no-decay", joined(options.no_decay)},
          {"epochs", fmt::to_string(options.epochs)},
          {"freeze", joined(options.tuning.frozen)},
          {"lora-rank", lora ? fmt::to_string(lora->rank) : ""},
          {"lora-alpha",
           lora ? fmt::to_string(lora->alpha.value_or(2 * static_cast<double>(lora->rank))) : ""},
          {"lora-dropout", lora ? fmt::to_string(lora->dropout) : ""},
          {"lora-targets", joined(options.tuning.lora_targets)},
          {"warmup", fmt::to_string(schedule.warmup)},
          {"lr-schedule", kDecays.at(static_cast<size_t>(schedule.decay))},
          {"steps", fmt::to_string(options.steps)},
          {"weight-decay", fmt::to_string(options.weight_decay)},
          {"clip", fmt::to_string(options.clip)},
          {"qk-clip", fmt::to_string(options.qk_clip)},
          {"router-loss", options.router_loss ? fmt::to_string(*options.router_loss) : ""},
          {"dtype", options.dtype == at::kFloat      ? "fp32"
                    : options.dtype == at::kBFloat16 ? "bf16"
                    : options.dtype == at::kHalf     ? "fp16"
                                                     : c10::toString(options.dtype)}};
}

std::string name_files(const DataFiles& files) {
  constexpr size_t kMostNamed = 3;
  const std::vector<std::string> names(
      files.begin(), files.size() > kMostNamed ? files.begin() + kMostNamed : files.end());
  return fmt::format("{}{}", fmt::join(names, ", "), files.size() > kMostNamed ? ", ..." : "");
}

void check_options(const TrainOptions& options) {
  TESSERA_CHECK(
      options.batch > 0 && options.micro_batches > 0 && options.micro_batches <= options.batch,
      "--micro-batches ({}) must be between 1 and --batch ({}).", options.micro_batches,
      options.batch);
  TESSERA_CHECK(options.save_every == 0 || !options.checkpoint.empty(),
                "--save-every needs --checkpoint.");
  TESSERA_CHECK(options.eval_every == 0 || !options.eval_data.empty(),
                "--eval-every needs --eval-data.");
  TESSERA_CHECK(options.trace.empty() || options.steps > 0,
                "--trace needs a step, but --steps is 0.");
  for (const int64_t step : options.trace_steps) {
    TESSERA_CHECK(options.trace.empty() || (step >= 1 && step <= options.steps),
                  "--trace-steps ({}) must be between 1 and --steps ({}).", step, options.steps);
  }
  TESSERA_CHECK(!options.data.empty(),
                "--data is required: text, JSON Lines, Parquet, or token ids in a .npy file.");
  TESSERA_CHECK(options.export_adapter.empty() || has_adapters(options),
                "--export-adapter needs --lora-rank or --adapter.");
  TESSERA_CHECK(
      options.learning_rate.floor <= options.learning_rate.peak.value_or(default_rate(options)),
      "--min-lr ({}) must not be above --lr.", options.learning_rate.floor);
  check_model_source(options.model);
  const auto config = models::read_config(options.model);
  lay_out(options, config);
  const auto& outline = config.outline();
  TESSERA_CHECK(options.router_loss.value_or(0) == 0 || outline.mixtures > 0,
                "--router-loss needs a model with experts, and {} has none.",
                options.model.string());
  const auto longest = outline.longest_sequence.value_or(INT64_MAX);
  TESSERA_CHECK(options.sequence_length <= longest, "--seq ({}) is above the model's {} ({}).",
                options.sequence_length,
                is_exported(config) ? "longest exported length" : "n_positions", longest);
  TESSERA_CHECK(options.export_folder.empty() || outline.export_obstacle.empty(),
                "--export: `transformers` could not load the model, since {}.",
                outline.export_obstacle);
}

}  // namespace tessera::detail
