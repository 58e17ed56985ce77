#include <tessera/models/hugging_face/peft.h>
#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/checkpoint/checkpoint_folder.h>
#include <tessera/training/checkpoint/fingerprint.h>
#include <tessera/training/report/metrics_file.h>
#include <tessera/training/run/model_source.h>
#include <tessera/training/run/resumption.h>
#include <tessera/training/run/run_outputs.h>

namespace tessera::detail {
namespace {

const char* const kRescueFolder = "unfinished";
constexpr std::string_view kTraceOpening = "{\"traceEvents\": [";

struct Output {
  const char* flag;
  Path path;
  bool is_folder;
};

std::vector<Output> outputs_of(const TrainOptions& options) {
  std::vector<Output> outputs{{"--checkpoint", options.checkpoint, true},
                              {"--export", options.export_folder, true},
                              {"--export-adapter", options.export_adapter, true},
                              {"--tensorboard", options.tensorboard, true},
                              {"--metrics", options.metrics, false},
                              {"--trace", options.trace, false}};
  std::erase_if(outputs, [](const Output& output) { return output.path.empty(); });
  return outputs;
}

/// Whether two paths name one file or folder, by any spelling or link. Neither need exist.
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
  inputs.insert(inputs.end(), {source, options.tuning.adapter});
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

/// Throws if an output is, or is inside, a step's folder. A subfolder of a checkpoint that already
/// exists is allowed, since it does that checkpoint no harm.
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

/// Throws if `path` holds something that `flag` did not write. The flag's own files start with
/// `opening`, or with as much of it as was written.
void check_is_own_kind(const char* flag, const Path& path, std::string_view opening) {
  if (!is_regular_file(path)) {
    return;
  }
  TESSERA_CHECK(!is_same_place(path, "/proc/self/fd/1") && !is_same_place(path, "/proc/self/fd/2"),
                "{} {} is where the run's messages are sent. Give each a file of its own.", flag,
                path.string());
  TESSERA_CHECK(opening.starts_with(MappedFile(path).bytes().substr(0, opening.size())),
                "{0} {1} holds something that {0} did not write. Name a new file.", flag,
                path.string());
}

/// A checksum of all that decides the numbers of a run's first steps: model, data and flags.
std::string recipe_of(const TrainOptions& options, const RunInputs& inputs) {
  auto notes = checkpoint_notes(options, inputs);
  notes.erase("steps");
  return in_hex(checksum_of(fmt::format("{}", notes)));
}

}  // namespace

RunOutputs::RunOutputs(const TrainOptions& options, const RunInputs& inputs)
    : options_(options), inputs_(inputs) {
  const auto outputs = outputs_of(options);
  if (!options.export_folder.empty() && !is_preset(options.model)) {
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
  check_is_own_kind("--metrics", options.metrics, MetricsFile::kOpening);
  check_trace();
  if (!options.checkpoint.empty()) {
    check_not_a_step(options.checkpoint);
    TESSERA_CHECK(options.steps > 0 || newest_step(options.checkpoint),
                  "--checkpoint {} has no checkpoint, and --steps 0 would save none. Check its "
                  "name, or leave it out to use the untrained model.",
                  options.checkpoint.string());
  }
  for (auto output = outputs.begin(); output != outputs.end(); ++output) {
    const auto is_same = [&](const Output& other) {
      return is_same_place(other.path, output->path);
    };
    if (output->is_folder && std::none_of(outputs.begin(), output, is_same)) {
      locks_.emplace_front(output->path);
    }
  }
  record_ = RunRecord::of(options.checkpoint, recipe_of(options, inputs));
  if (!options.export_folder.empty()) {
    export_at_start_ = list_export_folder();
    if (!options.overwrites) {
      check_export_is_free();
    }
  }
  check_adapter_folder_is_free();
  hold_trace();
}

RunOutputs::~RunOutputs() {
  std::error_code ignored;
  if (is_trace_new_ && file_size(options_.trace, ignored) == 0) {
    remove(options_.trace, ignored);
  }
}

void RunOutputs::check_trace() const {
  check_is_own_kind("--trace", options_.trace, kTraceOpening);
}

void RunOutputs::hold_trace() {
  const auto& path = options_.trace;
  // Opening a pipe would wait for its reader, and jobs may share a device.
  if (!path.empty() && !is_other(path)) {
    is_trace_new_ = !exists(symlink_status(path));
    TESSERA_CHECK(trace_.emplace(path, /*append=*/true).try_lock(),
                  "another job is writing to {}. Name another file.", path.string());
  }
}

RunOutputs::Listing RunOutputs::list_export_folder() const {
  Listing listing;
  for (const auto& entry : std::filesystem::directory_iterator(options_.export_folder)) {
    const std::string name = entry.path().filename();
    if (is_model_file(name) || inputs_.companions.contains(name)) {
      std::error_code ignored;
      listing[name] = {entry.file_size(ignored), entry.last_write_time(ignored)};
    }
  }
  return listing;
}

void RunOutputs::check_export_is_free() const {
  const auto& folder = options_.export_folder;
  std::string present;
  failure_of([&] { present = fingerprint_of_weights(weight_files(folder)); });
  // The process was killed between taking out old weights and putting in new ones.
  const bool was_interrupted =
      !record_.exports.empty() && present.empty() && exists(folder / UnfinishedExport::kFolder);
  if (was_interrupted || std::ranges::count(record_.exports, present) > 0) {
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
        (holds_checkpoints && (name.starts_with(RunRecord::kFile) || is_step_name(name))) ||
        (holds_events && name.starts_with("events.out.")) ||
        std::ranges::any_of(outputs, has_output);
    TESSERA_CHECK(is_own || !name.starts_with(kRescueFolder) || !newest_step(entry),
                  "--export {0} has the work of a run that stopped. Add --checkpoint {1} to go on "
                  "from it, or remove {1}.",
                  folder.string(), entry.path().string());
    TESSERA_CHECK(is_own,
                  "--export {} has files that this run did not write, such as {}. Name a new "
                  "folder, or add --overwrite to replace any model in it.",
                  folder.string(), name);
  }
}

void RunOutputs::claim_export(const std::vector<Path>& weights) {
  for (const auto& [name, stamp] : list_export_folder()) {
    const auto before = export_at_start_.find(name);
    TESSERA_CHECK(
        before != export_at_start_.end() && before->second == stamp,
        "{} was put there during the run. Move that model away, or name another --export.",
        (options_.export_folder / name).string());
  }
  record_.exports.push_back(fingerprint_of_weights(weights));
  record_.keep_in(options_.checkpoint);
}

void RunOutputs::check_adapter_folder_is_free() const {
  const auto& folder = options_.export_adapter;
  TESSERA_CHECK(!is_same_place(folder, options_.export_folder),
                "--export and --export-adapter are both {}. Give each a folder of its own.",
                folder.string());
  if (!folder.empty() && !options_.overwrites && exists(folder / kAdapterFile)) {
    TESSERA_CHECK(
        std::ranges::count(record_.exports, fingerprint_of_weights({folder / kAdapterFile})) > 0,
        "--export-adapter {} has an adapter that this run did not write. Name a new folder, "
        "or add --overwrite.",
        folder.string());
  }
}

void RunOutputs::claim_adapter(const std::vector<Path>& weights) {
  check_adapter_folder_is_free();
  record_.exports.push_back(fingerprint_of_weights(weights));
  record_.keep_in(options_.checkpoint);
}

std::string RunOutputs::make_rescue_folder() const {
  const auto& parent = main_export(options_);
  std::string name = kRescueFolder;
  for (int number = 2; exists(parent / name); ++number) {
    name = fmt::format("{}-{}", kRescueFolder, number);
  }
  make_folder(parent / name);
  record_.keep_in(parent / name);
  return name;
}

const Path& main_export(const TrainOptions& options) {
  return options.export_folder.empty() ? options.export_adapter : options.export_folder;
}

std::vector<ExportTarget> exports_of(const TrainOptions& options, const RunInputs& inputs,
                                     const models::LanguageModelImpl& model,
                                     std::optional<RunOutputs>& outputs) {
  std::vector<ExportTarget> exports;
  if (!options.export_adapter.empty()) {
    exports.push_back(
        {.folder = options.export_adapter,
         .companions = {{kAdapterConfigFile, adapter_config_json(model, options.model)}},
         .before_publishing = [&](const auto& weights) { outputs.value().claim_adapter(weights); },
         .is_adapter = true});
  }
  if (!options.export_folder.empty()) {
    exports.push_back({options.export_folder, inputs.companions, options.overwrites,
                       [&](const auto& weights) { outputs.value().claim_export(weights); }});
  }
  return exports;
}

}  // namespace tessera::detail
