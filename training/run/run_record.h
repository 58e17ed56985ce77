#pragma once

#include <vector>

#include <tessera/runtime/io/file.h>

namespace tessera::detail {

/// What the run in a checkpoint folder has written elsewhere, and so may replace. The record is
/// kept in that folder and identifies it, so that a run resumed from a copy of the folder cannot
/// replace the original's outputs.
struct RunRecord {
  static constexpr const char* kFile = ".outputs.json";

  /// The record of the run in `folder`, or a new one if that has none of its own. `recipe` stands
  /// for the run's model, data and flags: where no step was saved, only the same recipe is the same
  /// run.
  static RunRecord of(const Path& folder, const std::string& recipe);
  /// Writes the record to `folder`. A failure is ignored, since a checkpoint folder on a full disk
  /// must not prevent the export.
  void keep_in(const Path& folder) const;

  /// The run's random name, which every line of its metrics has.
  std::string name;
  std::string recipe;
  /// The fingerprints of the weights that it has exported.
  std::vector<std::string> exports;
  /// Whether an earlier command made the record.
  bool is_inherited = false;
};

}  // namespace tessera::detail
