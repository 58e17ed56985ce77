#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/checkpoint/checkpoint_folder.h>
#include <tessera/training/run/model_source.h>
#include <tessera/training/run/resumption.h>

namespace tessera::detail {
namespace {

/// Escaped, since a path need not be valid UTF-8.
NamedTexts quoted_paths(const TrainOptions& options) {
  return {{"model", fmt::format("{:?}", options.model.string())},
          {"data", fmt::format("{:?}", name_files(options.data))}};
}

NamedTexts flags_in(const NamedTexts& notes) {
  // Checkpoints of format version 1 have LibTorch's names of dtypes, and "any" for --steps where
  // the learning rate does not depend on it.
  const NamedTexts dtypes{{"Float", "fp32"}, {"BFloat16", "bf16"}, {"Half", "fp16"}};
  NamedTexts flags;
  for (const auto& [flag, unused] : settings({})) {
    if (const auto saved = notes.find(flag); saved != notes.end() && saved->second != "any") {
      flags[flag] = dtypes.contains(saved->second) ? dtypes.at(saved->second) : saved->second;
    }
  }
  return flags;
}

/// Empty if it is the same model.
std::string difference_of_models(const NamedTexts& notes, const RunInputs& inputs) {
  // Read and written again, in case this release has keys that the one that saved it lacked.
  auto saved = nlohmann::json::parse(
      models::config_json(parse_config(notes.at("fingerprint.config"), "the checkpoint's config")));
  auto present = nlohmann::json::parse(inputs.fingerprints.at("config"));
  auto both = saved;
  both.update(present);
  for (const auto& item : both.items()) {
    if (const auto& key = item.key(); saved[key] != present[key]) {
      return fmt::format("{} was {}, and is now {}", key, saved[key].dump(), present[key].dump());
    }
  }
  return notes.at("fingerprint.weights") == inputs.fingerprints.at("weights")
             ? ""
             : "it started from other weights";
}

std::string describe_change(const std::string& flag, const std::string& saved,
                            const NamedTexts& present) {
  const auto& now = present.at(flag);
  // A run that ends at --steps has 0 epochs.
  if (flag == "epochs" && now == "0") {
    return fmt::format("--steps {} takes the place of --epochs {}", present.at("steps"), saved);
  }
  if (flag == "epochs" && saved == "0") {
    return fmt::format("--epochs {} takes the place of --steps", now);
  }
  return fmt::format("--{} was {}, and is now {}", flag, saved, now);
}

}  // namespace

NamedTexts checkpoint_notes(const TrainOptions& options, const RunInputs& inputs) {
  auto notes = settings(options);
  notes.merge(quoted_paths(options));
  for (const char* part : {"config", "weights", "data"}) {
    notes[std::string("fingerprint.") + part] = inputs.fingerprints.at(part);
  }
  return notes;
}

NamedTexts saved_flags(const Path& folder) {
  const auto manifest = newest_manifest(folder);
  auto flags = manifest ? flags_in(manifest->info.notes) : NamedTexts();
  std::erase_if(flags, [](const auto& entry) { return entry.second.empty(); });
  if (manifest && !manifest->run.empty()) {
    flags["keep"] = fmt::to_string(manifest->keep);
  }
  return flags;
}

Changes changes_since(int64_t step, const NamedTexts& notes, const TrainOptions& options,
                      const RunInputs& inputs) {
  const auto folder = options.checkpoint.string();
  auto saved = flags_in(notes);
  auto present = settings(options);
  if (options.learning_rate.decay == LearningRateSchedule::Decay::Constant) {
    saved.erase("steps");
  }
  // Of the files of a version 1 checkpoint, only the names are known.
  const bool knows_files = notes.contains("fingerprint.config");
  std::string new_data;
  if (knows_files) {
    const auto difference = difference_of_models(notes, inputs);
    TESSERA_CHECK(difference.empty() || notes.at("model") != quoted_paths(options).at("model"),
                  "{} holds a run of --model {}, which is not the model that it was then: {}. Give "
                  "the model as it was, or a new --checkpoint folder.",
                  folder, notes.at("model"), difference);
    TESSERA_CHECK(
        difference.empty(),
        "{} holds a run of another model: {}. Give the --model that it had ({}), or a new "
        "--checkpoint folder.",
        folder, difference, notes.at("model"));
    if (notes.at("fingerprint.data") != inputs.fingerprints.at("data")) {
      new_data = fmt::format("{} is not the data that it had", name_files(options.data));
    }
  } else {
    present.merge(quoted_paths(options));
    saved.insert(notes.lower_bound("data"), notes.upper_bound("data"));
    saved.insert(notes.lower_bound("model"), notes.upper_bound("model"));
  }
  Changes changes;
  for (const auto& [flag, value] : saved) {
    if (value != present.at(flag)) {
      const auto change = describe_change(flag, value, present);
      // Only Adam and AdamW keep the same state.
      TESSERA_CHECK(flag != "optimizer" ||
                        (value.starts_with("adam") && present.at(flag).starts_with("adam")),
                    "{} holds the state of another optimizer: {}. Leave the flag out, or --export "
                    "the run and start a new one from that --model.",
                    folder, change);
      TESSERA_CHECK(
          flag != "freeze" && !flag.starts_with("lora-"),
          "{} holds a run that trains other parameters: {}. Leave the flag out, or --export "
          "the run and start a new one from that --model.",
          folder, change);
      changes.notes.push_back(change + ".");
      if (knows_files && std::count(kOrderFlags.begin(), kOrderFlags.end(), flag) > 0) {
        new_data = change;
      }
    }
  }
  changes.has_new_data = !new_data.empty();
  TESSERA_CHECK(!changes.has_new_data || options.allows_new_data,
                "{} holds a run on other data, or in another order: {}. If that is meant, add "
                "--allow-new-data. For a new run, give a new --checkpoint folder.",
                folder, new_data);
  if (changes.has_new_data) {
    changes.notes.emplace_back("the data is new, and is read from its start.");
  }
  TESSERA_CHECK(step <= options.steps,
                "{} is at step {}, which is past --steps ({}). Give --steps {} or more.", folder,
                step, options.steps, step);
  return changes;
}

}  // namespace tessera::detail
