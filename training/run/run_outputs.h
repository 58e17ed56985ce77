#pragma once

#include <list>

#include <tessera/models/hugging_face/model_folder.h>
#include <tessera/runtime/io/folder_lock.h>
#include <tessera/training/train_options.h>

namespace tessera::detail {

/// A run's claim on the places that it writes to. Rank 0 makes it before the model is loaded.
class RunOutputs {
 public:
  /// Throws if an output is an input or another output, if another job holds one, or if the export
  /// would go over anything but this run's own.
  explicit RunOutputs(const TrainOptions& options);

  /// Where in the metrics file an attempt began that ended before its first save, if one did.
  std::optional<int64_t> unsaved_metrics() const { return unsaved_metrics_; }
  /// For a run that starts at step 0, whose lines will follow byte `offset` of the metrics file.
  void note_first_metrics(int64_t offset);
  /// From now on, an export with this weights file is the run's own.
  void note_export(const Path& weights);

 private:
  void check_export_is_free() const;
  void read_record();
  void write_record() const;

  const TrainOptions& options_;
  std::list<FolderLock> locks_;
  std::optional<int64_t> unsaved_metrics_;
  std::vector<std::string> exports_;
};

}  // namespace tessera::detail
