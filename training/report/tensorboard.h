#pragma once

#include <tessera/training/report/log_file.h>

namespace tessera::detail {

/// Writes scalars to a new event file in a folder, flushed as they come.
class TensorBoardWriter {
 public:
  static constexpr const char* kName = "TensorBoard";

  explicit TensorBoardWriter(const Path& folder);
  /// Readers drop what earlier files of the folder have from `first_step` on.
  void mark_start(int64_t first_step);
  void add_scalar(std::string_view tag, double value, int64_t step);
  void check_in_place() const { file_.check_in_place(); }
  /// Whether the folder has the events of an earlier command.
  bool has_earlier_files() const;

 private:
  void write_event(const std::string& fields);

  LogFile file_;
};

}  // namespace tessera::detail
