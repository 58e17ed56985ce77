#pragma once

#include <vector>

#include <tessera/training/report/log_file.h>

namespace tessera::detail {

/// JSON lines that start with their step and the name of their run. A line is replaced only when
/// the same run takes its step again. `fields` are JSON members, each with a comma before it.
class MetricsFile {
 public:
  static constexpr const char* kName = "metrics";
  /// The text that every line starts with.
  static constexpr std::string_view kOpening = "{\"step\": ";

  /// Removes a last line that was cut short.
  MetricsFile(const Path& path, const std::string& run);

  /// `fields` must have the loss.
  void write_step(int64_t step, const std::string& fields);
  /// Adds the loss and `fields` to the step's line if that has no evaluation yet, and otherwise
  /// gives them a line of their own. An evaluation that the file has already is not written again.
  void write_evaluation(int64_t step, const std::string& eval_loss, const std::string& fields);
  void check_in_place() const { file_.check_in_place(); }

 private:
  struct Line {
    size_t offset;
    /// Without its line end.
    std::string text;
  };

  std::string opening(int64_t step) const;
  /// The lines of this step that earlier commands of the run wrote.
  std::vector<Line> earlier_lines(int64_t step) const;
  void replace(const Line& line, std::string text);

  LogFile file_;
  std::string run_field_;
  /// The highest step that the run had in the file when it was opened.
  int64_t last_earlier_step_ = -1;
};

}  // namespace tessera::detail
