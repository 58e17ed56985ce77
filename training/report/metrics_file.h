#pragma once

#include <optional>

#include <tessera/runtime/io/file.h>

namespace tessera::detail {

/// Where a run's logs stood at the step that it starts from.
struct LogPosition {
  int64_t step = 0;
  /// The line of metrics of that step. Its timings tell it from any other run's.
  std::string line;
  /// At step 0, the byte at which an earlier attempt of the run began.
  std::optional<int64_t> offset;
};

/// JSON lines that start with their step. Lines of other runs in the file are left alone.
class MetricsFile {
 public:
  static constexpr const char* kName = "metrics";

  /// The text that a step's line starts with.
  static std::string opening(int64_t step);
  /// `line` with this `eval_loss` as its last field, in place of any that it has.
  static std::string with_eval_loss(std::string_view line, std::string_view value);

  /// Removes the lines that the run wrote after `position`, and a last one that was cut short.
  MetricsFile(Path path, const LogPosition& position);

  /// The size of the file when it was opened.
  int64_t start() const { return start_; }
  void append(const std::string& line);
  /// Puts `line` in place of the one at the position, or at the end if that was not found.
  void amend(const std::string& line);

 private:
  void replace(size_t begin, size_t end, const std::string& text);

  Path path_;
  OutputFile file_;
  int64_t start_ = 0;
  /// Where the position's line begins and ends.
  std::optional<std::pair<size_t, size_t>> found_;
};

}  // namespace tessera::detail
