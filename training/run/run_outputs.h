#pragma once

#include <list>

#include <tessera/models/language_model.h>
#include <tessera/runtime/io/folder_lock.h>
#include <tessera/training/run/run_inputs.h>
#include <tessera/training/run/run_record.h>

namespace tessera::detail {

/// Checks and locks the places that a run writes to. Rank 0 makes it before the model is loaded.
class RunOutputs {
 public:
  /// Throws if an output is an input or another output, if another job holds one, or if one would
  /// go over anything but this run's own.
  RunOutputs(const TrainOptions& options, const RunInputs& inputs);
  ~RunOutputs();

  const RunRecord& record() const { return record_; }
  /// Throws if the trace would replace a file of another kind.
  void check_trace() const;
  /// Call it just before an export with these files of weights replaces anything. Throws if a
  /// model's files have been put in the folder during the run. From now on, that export is the
  /// run's own.
  void claim_export(const std::vector<Path>& weights);
  void claim_adapter(const std::vector<Path>& weights);
  /// Makes a new folder inside the export's, for the checkpoint of a run that has no other place to
  /// keep its work. Returns its name.
  std::string make_rescue_folder() const;

 private:
  /// The size and the time of the last change of each of a model's files, by name.
  using Listing = std::map<std::string, std::pair<uintmax_t, std::filesystem::file_time_type>>;

  Listing list_export_folder() const;
  void check_export_is_free() const;
  void check_adapter_folder_is_free() const;
  void hold_trace();

  const TrainOptions& options_;
  const RunInputs& inputs_;
  std::list<FolderLock> locks_;
  RunRecord record_;
  Listing export_at_start_;
  std::optional<OutputFile> trace_;
  bool is_trace_new_ = false;
};

/// The folder of --export, or else that of --export-adapter.
const Path& main_export(const TrainOptions& options);
/// What the run exports. Only rank 0 has `outputs`.
std::vector<ExportTarget> exports_of(const TrainOptions& options, const RunInputs& inputs,
                                     const models::LanguageModelImpl& model,
                                     std::optional<RunOutputs>& outputs);

}  // namespace tessera::detail
