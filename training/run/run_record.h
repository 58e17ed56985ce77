#pragma once

#include <vector>

#include <tessera/runtime/io/file.h>

namespace tessera::detail {

/// What the run in a checkpoint folder has written elsewhere, and so may replace. It is kept in
/// that folder and names it, because a copy of the folder is a branch that owns nothing yet.
struct RunRecord {
  static constexpr const char* kFile = ".outputs.json";

  /// The record of the run in `folder`, or a new one if that has none of its own. `recipe` stands
  /// for the run's model, data and flags: where no step was saved, only the same recipe is the same
  /// run.
  static RunRecord of(const Path& folder, const std::string& recipe);
  /// A failure is ignored, since a checkpoint folder on a full disk must not cost the export.
  void keep_in(const Path& folder) const;

  /// Every line of the run's metrics has it.
  std::string name;
  std::string recipe;
  /// The fingerprints of the weights that it has exported.
  std::vector<std::string> exports;
  /// Whether an earlier command made the record.
  bool is_inherited = false;
};

}  // namespace tessera::detail
