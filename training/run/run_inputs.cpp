#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/io/json.h>
#include <tessera/runtime/job/activity.h>
#include <tessera/training/checkpoint/fingerprint.h>
#include <tessera/training/run/learner.h>
#include <tessera/training/run/run_inputs.h>

namespace tessera::detail {
namespace {

TokenDataOptions data_options(const TrainOptions& options, const models::ModelConfig& config) {
  return {.sequence_length = options.sequence_length,
          .vocab_size = std::visit([](const auto& known) { return known.vocab_size; }, config),
          .model = options.model};
}

TokenData open_training_data(const TrainOptions& options, const models::ModelConfig& config) {
  auto reading = data_options(options, config);
  reading.shuffle_seed = options.shuffle ? std::optional(options.seed) : std::nullopt;
  return {options.data, reading};
}

/// Reads the first `sequences` until one has a target, or all of them if `reads_all`.
void check_has_target(const TokenData& data, int64_t sequences, bool reads_all,
                      const DataFiles& files) {
  int64_t targets = 0;
  for (int64_t first = 0, count = 1; first < sequences && (reads_all || targets == 0);
       first += count, count = std::min<int64_t>(2 * count, 64)) {
    targets += count_targets(data.batch(first, std::min(count, sequences - first)));
  }
  TESSERA_CHECK(targets > 0, "{}: no token is a target, since all are padding (-100).",
                name_files(files));
}

}  // namespace

RunInputs::RunInputs(const TrainOptions& options)
    : config(models::read_config(options.model)), data(open_training_data(options, config)) {
  check_has_target(data, data.sequences(), /*reads_all=*/false, options.data);
  if (!options.eval_data.empty()) {
    auto reading = data_options(options, config);
    reading.pads_last_sequence = true;
    const auto& held_out = eval_data.emplace(options.eval_data, reading);
    check_has_target(held_out, eval_sequences(held_out, options), /*reads_all=*/true,
                     options.eval_data);
  }
  if (!options.export_folder.empty()) {
    companions = read_companions(config, options.model);
  }
  fingerprints = {
      {"config", models::config_json(config)},
      {"weights",
       has_weights(options.model) ? fingerprint_of_weights(weight_files(options.model)) : "new"},
      {"data", fingerprint_of_data(options.data)},
      {"eval-data", fingerprint_of_data(options.eval_data)}};
}

void check_ranks_have_same_run(const World& world, const TrainOptions& options,
                               const RunInputs& inputs) {
  const auto presence = [](const Path& path) { return path.empty() ? "left out" : "given"; };
  auto flags = settings(options);
  flags.insert({{"micro-batches", fmt::to_string(options.micro_batches)},
                {"save-every", fmt::to_string(options.save_every)},
                {"keep", fmt::to_string(options.keep)},
                {"eval-every", fmt::to_string(options.eval_every)},
                {"eval-batches", fmt::to_string(options.eval_batches)},
                {"checkpoint", presence(options.checkpoint)},
                {"export", presence(options.export_folder)},
                {"trace", presence(options.trace)},
                {"trace-steps", fmt::format("{}", options.trace_steps)}});
  const auto all = everyone_in(world).exchange(
      "start training", nlohmann::json::array({flags, inputs.fingerprints}).dump());
  const int64_t rank =
      std::ranges::find_if(all, [&](const auto& text) { return text != all[0]; }) - all.begin();
  if (rank == world.size()) {
    return;
  }
  const auto first = nlohmann::json::parse(all[0]);
  const auto other = nlohmann::json::parse(all[rank]);
  const auto first_name = Activity::get().name({0});
  const auto other_name = Activity::get().name({rank});
  for (const auto& [flag, own] : flags) {
    if (first[0][flag] != other[0][flag]) {
      fail_everywhere(
          fmt::format("ranks were given different flags: --{} is {} for {}, but {} for {}.", flag,
                      first[0][flag].get<std::string>(), first_name,
                      other[0][flag].get<std::string>(), other_name));
    }
  }
  std::vector<std::string> parts;
  for (const auto& [part, own] : inputs.fingerprints) {
    if (first[1][part] != other[1][part]) {
      parts.push_back(part == "config" || part == "weights" ? "the model's " + part : "--" + part);
    }
  }
  fail_everywhere(fmt::format("{} and {} differ in {}. Give every host the same files.", first_name,
                              other_name, fmt::join(parts, " and ")));
}

int64_t eval_sequences(const TokenData& data, const TrainOptions& options) {
  return options.eval_batches > 0 ? std::min(data.sequences(), options.eval_batches * options.batch)
                                  : data.sequences();
}

TokenBatch eval_batch(const TokenData& data, const TrainOptions& options, int64_t first) {
  return data.batch(first, std::min(options.batch, eval_sequences(data, options) - first));
}

}  // namespace tessera::detail
