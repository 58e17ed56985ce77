#include <tessera/models/exported/language_model.h>
#include <tessera/models/hugging_face/peft.h>
#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/io/json.h>
#include <tessera/runtime/job/activity.h>
#include <tessera/training/checkpoint/checkpoint_folder.h>
#include <tessera/training/checkpoint/fingerprint.h>
#include <tessera/training/data/packed_rows.h>
#include <tessera/training/data/prepare.h>
#include <tessera/training/run/learner.h>
#include <tessera/training/run/run_inputs.h>

namespace tessera::detail {
namespace {

PreparedData prepare(const DataFiles& files, const TrainOptions& options) {
  return prepare_data(files, options.tokenizer, options.model, options.encoding);
}

OpenData open_data(const DataFiles& files, const TrainOptions& options, bool is_whole) {
  auto [readable, names] = prepare(files, options);
  std::vector<Path> parts;
  for (const auto& file : readable) {
    if (is_token_folder(file)) {
      std::ranges::transform(kTokenFolderFiles, std::back_inserter(parts),
                             [&](const char* name) { return file / name; });
    } else {
      parts.push_back(file);
    }
  }
  return {
      {readable,
       {.sequence_length = options.sequence_length,
        .vocab_size = models::read_config(options.model).outline().vocab_size,
        .shuffle_seed = options.shuffle && !is_whole ? std::optional(options.seed) : std::nullopt,
        .pads_last_sequence = is_whole,
        .names = std::move(names),
        .packs_examples = !is_exported(options.model)}},
      fingerprint_of_data(parts)};
}

int64_t rows_of_epochs(const TokenData& data, const TrainOptions& options) {
  return std::llround(std::ceil(options.epochs * static_cast<double>(data.sequences()) - 1e-6));
}

int64_t steps_of_epochs(const TrainOptions& options) {
  auto [data, fingerprint] = open_data(options.data, options, /*is_whole=*/false);
  int64_t step = 0;
  int64_t position = 0;
  // A resumed run counts on from its saved position, since earlier steps may have had another
  // --batch.
  if (auto saved = newest_manifest(options.checkpoint)) {
    auto& notes = saved->info.notes;
    step = saved->info.step;
    const auto present = settings(options);
    const auto is_kept = [&](const char* flag) { return notes[flag] == present.at(flag); };
    if (notes["fingerprint.data"] == fingerprint && std::ranges::all_of(kOrderFlags, is_kept)) {
      position = std::strtoll(notes[kPositionNote].c_str(), nullptr, 10);
    }
  }
  return step +
         (std::max<int64_t>(rows_of_epochs(data, options) - position, 0) + options.batch - 1) /
             options.batch;
}

std::string fingerprint_of_source(const TrainOptions& options) {
  auto fingerprint = has_weights(options.model)
                         ? fingerprint_of_weights(weight_files(options.model))
                     : is_exported(options.model) ? fingerprint_of_data({options.model})
                                                  : "new";
  if (const auto& adapter = options.tuning.adapter; !adapter.empty()) {
    std::ignore = PeftFolder(adapter);
    fingerprint += fingerprint_of_weights({adapter / kAdapterFile});
  }
  return fingerprint;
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

int64_t within_positions(int64_t length, const Path& model) {
  return std::min(length, models::read_config(model).outline().longest_sequence.value_or(length));
}

TrainOptions completed(TrainOptions options) {
  auto& peak = options.learning_rate.peak;
  peak = peak.value_or(default_rate(options));
  if (std::exchange(options.fits_longest_example, false)) {
    for (const auto& files : {options.data, options.eval_data}) {
      for (const auto& file : prepare(files, options).files) {
        const int64_t longest = is_token_folder(file) ? PackedRows::longest_unsplittable(file) : 0;
        options.sequence_length = std::max(options.sequence_length, longest);
      }
    }
    options.sequence_length = within_positions(options.sequence_length, options.model);
  }
  if (options.epochs > 0 && options.batch > 0 && !options.data.empty()) {
    options.steps = steps_of_epochs(options);
  }
  return options;
}

OpenData open_whole(const DataFiles& files, const TrainOptions& options) {
  auto opened = open_data(files, options, /*is_whole=*/true);
  check_has_target(opened.data, eval_sequences(opened.data, options), /*reads_all=*/true, files);
  return opened;
}

int64_t rows_at(int64_t position, const TokenData& data, const TrainOptions& options) {
  return options.epochs > 0
             ? std::clamp<int64_t>(rows_of_epochs(data, options) - position, 1, options.batch)
             : options.batch;
}

RunInputs::RunInputs(const TrainOptions& options)
    : RunInputs(options, open_data(options.data, options, /*is_whole=*/false)) {}

RunInputs::RunInputs(const TrainOptions& options, OpenData training)
    : config(models::read_config(options.model)), data(std::move(training.data)) {
  check_has_target(data, data.sequences(), /*reads_all=*/false, options.data);
  fingerprints = {{"config", models::config_json(config)},
                  {"weights", fingerprint_of_source(options)},
                  {"data", training.fingerprint},
                  {"eval-data", "none"}};
  if (!options.eval_data.empty()) {
    auto held_out = open_whole(options.eval_data, options);
    eval_data = std::move(held_out.data);
    fingerprints["eval-data"] = held_out.fingerprint;
  }
  if (!options.export_folder.empty()) {
    companions = read_companions(config, options.model);
    // The export must come with the tokenizer that it was trained with.
    if (!options.tokenizer.empty()) {
      const auto replaced =
          has_weights(options.model) ? tokenizer_files(options.model) : std::vector<Path>();
      for (const auto& file : replaced) {
        companions.erase(file.lexically_relative(options.model));
      }
      const auto folder = tokenizer_folder(options.tokenizer, options.model);
      for (const auto& file : folder.empty() ? std::vector<Path>() : tokenizer_files(folder)) {
        companions[file.lexically_relative(folder)] = MappedFile(file).bytes();
      }
    }
  }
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
                {"export-adapter", presence(options.export_adapter)},
                {"export-file-mb", fmt::to_string(options.export_options.largest_file)},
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
