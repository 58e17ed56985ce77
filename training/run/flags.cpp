#include <tessera/runtime/support/error.h>
#include <tessera/training/run/flags.h>
#include <tessera/training/run/model_source.h>
#include <tessera/training/run/stages.h>

namespace tessera::detail {

NamedTexts settings(const TrainOptions& options) {
  const auto& schedule = options.learning_rate;
  constexpr std::array kOptimizers{"adamw", "adam", "sgd", "muon"};
  constexpr std::array kDecays{"constant", "cosine", "linear"};
  return {{"batch", fmt::to_string(options.batch)},
          {"seq", fmt::to_string(options.sequence_length)},
          {"no-shuffle", fmt::to_string(!options.shuffle)},
          {"seed", fmt::to_string(options.seed)},
          {"optimizer", kOptimizers.at(static_cast<size_t>(options.optimizer))},
          {"lr", fmt::to_string(schedule.peak.value_or(default_learning_rate(options.model)))},
          {"warmup", fmt::to_string(schedule.warmup)},
          {"lr-schedule", kDecays.at(static_cast<size_t>(schedule.decay))},
          {"steps", fmt::to_string(options.steps)},
          {"weight-decay", fmt::to_string(options.weight_decay)},
          {"clip", fmt::to_string(options.clip)},
          {"qk-clip", fmt::to_string(options.qk_clip)},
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
                "--data is required: a text file, or token ids in a .npy file.");
  check_model_source(options.model);
  const auto config = models::read_config(options.model);
  lay_out(options, config);
  if (const auto* gpt2 = std::get_if<models::Gpt2Config>(&config);
      gpt2 != nullptr && gpt2->n_positions > 0) {
    TESSERA_CHECK(options.sequence_length <= gpt2->n_positions,
                  "--seq ({}) is above the model's n_positions ({}).", options.sequence_length,
                  gpt2->n_positions);
  }
  if (const auto* llama = std::get_if<models::LlamaConfig>(&config)) {
    TESSERA_CHECK(
        options.export_folder.empty() || llama->hidden_size % llama->num_attention_heads == 0,
        "--export: `transformers` loads no Llama whose hidden_size ({}) is not a multiple of its "
        "num_attention_heads ({}).",
        llama->hidden_size, llama->num_attention_heads);
  }
}

}  // namespace tessera::detail
