#include <tessera/dtensor/comm/world_state.h>
#include <tessera/dtensor/support/error.h>
#include <tessera/training/flags.h>
#include <tessera/training/stages.h>

namespace tessera::detail {

TokenData open_data(const std::filesystem::path& path, const TrainOptions& options,
                    int64_t vocab_size, bool shuffles) {
  return {
      path,
      {options.sequence_length, vocab_size, shuffles ? std::optional(options.seed) : std::nullopt}};
}

std::map<std::string, std::string> settings(const TrainOptions& options) {
  const auto& schedule = options.learning_rate;
  constexpr std::array kOptimizers{"adamw", "adam", "sgd", "muon"};
  constexpr std::array kDecays{"constant", "cosine", "linear"};
  return {{"batch", fmt::to_string(options.batch)},
          {"seq", fmt::to_string(options.sequence_length)},
          {"no-shuffle", fmt::to_string(!options.shuffle)},
          {"seed", fmt::to_string(options.seed)},
          {"optimizer", kOptimizers.at(static_cast<size_t>(options.optimizer))},
          {"lr", fmt::to_string(schedule.peak)},
          {"warmup", fmt::to_string(schedule.warmup)},
          {"lr-schedule", kDecays.at(static_cast<size_t>(schedule.decay))},
          {"steps", schedule.decay == LearningRateSchedule::Decay::Constant
                        ? "any"
                        : fmt::to_string(options.steps)},
          {"weight-decay", fmt::to_string(options.weight_decay)},
          {"clip", fmt::to_string(options.clip)},
          {"qk-clip", fmt::to_string(options.qk_clip)},
          {"dtype", c10::toString(options.dtype)}};
}

std::map<std::string, std::string> checkpoint_notes(const TrainOptions& options) {
  auto notes = settings(options);
  // Escaped, since a path need not be valid UTF-8.
  notes["model"] = fmt::format("{:?}", options.model.string());
  notes["data"] = fmt::format("{:?}", options.data.string());
  return notes;
}

void for_each_eval_batch(const TokenData& data, const TrainOptions& options,
                         const std::function<void(const TokenBatch&)>& visit) {
  const int64_t sequences = std::min(data.sequences(), options.eval_batches * options.batch);
  for (int64_t first = 0; first < sequences; first += options.batch) {
    visit(data.batch(first, std::min(options.batch, sequences - first)));
  }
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
  for (const int64_t step : options.trace_steps) {
    TESSERA_CHECK(options.trace.empty() || (step >= 1 && step <= options.steps),
                  "--trace-steps ({}) must be between 1 and --steps ({}).", step, options.steps);
  }
  TESSERA_CHECK(!options.data.empty(),
                "--data is required: a text file, or token ids in a .npy file.");
  const auto config = models::read_config(options.model);
  lay_out(options, config);
  const int64_t vocab_size = std::visit([](const auto& known) { return known.vocab_size; }, config);
  if (const auto* gpt2 = std::get_if<models::Gpt2Config>(&config);
      gpt2 != nullptr && gpt2->n_positions > 0) {
    TESSERA_CHECK(options.sequence_length <= gpt2->n_positions,
                  "--seq ({}) is above the model's n_positions ({}).", options.sequence_length,
                  gpt2->n_positions);
  }
  open_data(options.data, options, vocab_size, /*shuffles=*/false).batch(0, 1);
  if (!options.eval_data.empty()) {
    for_each_eval_batch(open_data(options.eval_data, options, vocab_size, /*shuffles=*/false),
                        options, [](const TokenBatch&) {});
  }
}

void check_same_flags(const World& world, const TrainOptions& options) {
  const auto own = fmt::format("{} --steps {} --micro-batches {} --save-every {} --eval-every {}",
                               settings(options), options.steps, options.micro_batches,
                               options.save_every, options.eval_every);
  const auto all = everyone_in(world).exchange("start training", own);
  for (size_t rank = 0; rank < all.size(); ++rank) {
    TESSERA_CHECK(all[rank] == all[0],
                  "ranks were given different flags:\n  rank 0: {}\n  rank {}: {}", all[0], rank,
                  all[rank]);
  }
}

}  // namespace tessera::detail
