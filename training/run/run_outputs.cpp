#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/io/json.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/checkpoint/checkpoint_folder.h>
#include <tessera/training/checkpoint/fingerprint.h>
#include <tessera/training/run/run_outputs.h>

namespace tessera::detail {
namespace {

/// In the checkpoint folder. It has what the run wrote at times when it saved no checkpoint.
const char* const kRecordFile = ".outputs.json";

struct Output {
  const char* flag;
  Path path;
  bool is_folder;
};

std::vector<Output> outputs_of(const TrainOptions& options) {
  std::vector<Output> outputs{{"--checkpoint", options.checkpoint, true},
                              {"--export", options.export_folder, true},
                              {"--tensorboard", options.tensorboard, true},
                              {"--metrics", options.metrics, false},
                              {"--trace", options.trace, false}};
  std::erase_if(outputs, [](const Output& output) { return output.path.empty(); });
  return outputs;
}

/// By any spelling or link. Neither need exist.
bool is_same_place(const Path& first, const Path& second) {
  std::error_code absent;
  return !first.empty() && !second.empty() &&
         (equivalent(first, second, absent) || (lies_in(first, second) && lies_in(second, first)));
}

bool is_part_of_model(const Path& file, const Path& folder) {
  return is_model_file(file.filename()) && is_same_place(absolute(file).parent_path(), folder);
}

void check_spares_inputs(const Output& output, const TrainOptions& options) {
  auto inputs = source_files(options.model);
  for (const auto& files : {options.data, options.eval_data, DataFiles(options.config_file)}) {
    inputs.insert(inputs.end(), files.begin(), files.end());
  }
  const Path source = has_weights(options.model) ? options.model : "";
  inputs.push_back(source);
  const bool is_export = output.path == options.export_folder;
  for (const auto& input : inputs) {
    TESSERA_CHECK(
        !is_same_place(output.path, input) && !(is_export && is_part_of_model(input, output.path)),
        "{} {} would write over {}, which the run reads. Name another place.", output.flag,
        output.path.string(), input.string());
  }
  TESSERA_CHECK(!is_part_of_model(output.path, source) &&
                    !is_part_of_model(output.path, options.export_folder),
                "{} {} would pass for one of a model's files. Give it another name.", output.flag,
                output.path.string());
}

/// Only a folder of its own inside a finished checkpoint does that checkpoint no harm.
void check_spares_checkpoints(const Output& output, const Path& checkpoints) {
  const auto path = weakly_canonical(absolute(output.path));
  for (auto step = path; step.has_relative_path(); step = step.parent_path()) {
    if (is_step_name(step.filename()) && is_same_place(step.parent_path(), checkpoints)) {
      TESSERA_CHECK(output.is_folder && exists(step) && !is_same_place(step, path),
                    "{} {} is where --checkpoint saves a step. Name another place.", output.flag,
                    output.path.string());
    }
  }
}

std::string metrics_key(const TrainOptions& options) {
  return in_hex(checksum_of(absolute(options.metrics).lexically_normal().string()));
}

}  // namespace

RunOutputs::RunOutputs(const TrainOptions& options) : options_(options) {
  const auto outputs = outputs_of(options);
  if (!options.export_folder.empty()) {
    check_spares_source(options.export_folder, options.model);
  }
  for (const auto& output : outputs) {
    check_spares_inputs(output, options);
    if (!options.checkpoint.empty()) {
      check_spares_checkpoints(output, options.checkpoint);
    }
  }
  TESSERA_CHECK(!is_same_place(options.metrics, options.trace) || is_character_file(options.trace),
                "--metrics and --trace are both {}. Give each a file of its own.",
                options.trace.string());
  if (!options.checkpoint.empty()) {
    check_not_a_step(options.checkpoint);
  }
  for (auto output = outputs.begin(); output != outputs.end(); ++output) {
    const auto is_same = [&](const Output& other) {
      return is_same_place(other.path, output->path);
    };
    if (output->is_folder && std::none_of(outputs.begin(), output, is_same)) {
      locks_.emplace_front(output->path);
    }
  }
  read_record();
  if (!options.export_folder.empty() && !options.overwrites) {
    check_export_is_free();
  }
}

void RunOutputs::check_export_is_free() const {
  const auto& folder = options_.export_folder;
  std::string present;
  failure_of([&] { present = fingerprint_of_weights({folder / kWeightsFile}); });
  // The process was killed between taking out old weights and putting in new ones.
  const bool was_interrupted =
      !exports_.empty() && present.empty() && exists(folder / UnfinishedExport::kFolder);
  if (was_interrupted || std::ranges::count(exports_, present) > 0) {
    return;
  }
  const bool holds_checkpoints = is_same_place(folder, options_.checkpoint);
  const bool holds_events = is_same_place(folder, options_.tensorboard);
  auto outputs = outputs_of(options_);
  // The shell may have sent the run's messages there.
  outputs.insert(outputs.end(), {{"", "/proc/self/fd/1", false}, {"", "/proc/self/fd/2", false}});
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    const auto has_output = [&](const Output& output) { return lies_in(output.path, entry); };
    const bool is_own =
        name == FolderLock::kFile || name == UnfinishedExport::kFolder ||
        (holds_checkpoints && (name.starts_with(kRecordFile) || is_step_name(name))) ||
        (holds_events && name.starts_with("events.out.")) ||
        std::ranges::any_of(outputs, has_output);
    TESSERA_CHECK(is_own,
                  "--export {} has files that this run did not write, such as {}. Name a new "
                  "folder, or add --overwrite to replace any model in it.",
                  folder.string(), name);
  }
}

void RunOutputs::read_record() {
  const auto path = options_.checkpoint / kRecordFile;
  if (options_.checkpoint.empty() || !exists(path)) {
    return;
  }
  const auto record = read_json(path);
  if (newest_step(options_.checkpoint)) {
    exports_ = record.value("exports", exports_);
  } else if (!options_.metrics.empty() && record.contains(metrics_key(options_))) {
    unsaved_metrics_ = record[metrics_key(options_)];
  } else {
    remove(path);
  }
}

void RunOutputs::write_record() const {
  if (options_.checkpoint.empty()) {
    return;
  }
  nlohmann::json record{{"exports", exports_}};
  if (unsaved_metrics_) {
    record[metrics_key(options_)] = *unsaved_metrics_;
  }
  const auto path = options_.checkpoint / kRecordFile;
  const auto unfinished = Path(path) += ".new";
  write_synced(unfinished, record.dump() + "\n");
  rename(unfinished, path);
}

void RunOutputs::note_first_metrics(int64_t offset) {
  unsaved_metrics_ = offset;
  write_record();
}

void RunOutputs::note_export(const Path& weights) {
  exports_.push_back(fingerprint_of_weights({weights}));
  // A checkpoint folder on a full disk must not cost the export.
  failure_of([&] { write_record(); });
}

}  // namespace tessera::detail
