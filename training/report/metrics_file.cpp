#include <tessera/runtime/support/error.h>
#include <tessera/training/report/metrics_file.h>

namespace tessera::detail {
namespace {

constexpr std::string_view kStepKey = "{\"step\": ";
constexpr std::string_view kEvalKey = ", \"eval_loss\": ";

/// The part of a line that a later evaluation does not change.
std::string_view before_evaluation(std::string_view line) {
  return line.substr(0, std::min(line.find(kEvalKey), line.rfind('}')));
}

}  // namespace

std::string MetricsFile::opening(int64_t step) {
  return fmt::format("{}{}", kStepKey, step);
}

std::string MetricsFile::with_eval_loss(std::string_view line, std::string_view value) {
  return fmt::format("{}{}{}}}", before_evaluation(line), kEvalKey, value);
}

MetricsFile::MetricsFile(Path path, const LogPosition& position)
    : path_(std::move(path)), file_(path_, /*append=*/true) {
  if (!is_regular_file(path_)) {
    return;
  }
  TESSERA_CHECK(file_.try_lock(), "another job is writing to {}. Name another file.",
                path_.string());
  const MappedFile mapped(path_);
  auto text = mapped.bytes();
  const size_t whole_lines = text.rfind('\n') + 1;
  const auto rest = text.substr(whole_lines);
  const bool is_torn = rest.starts_with(kStepKey) || kStepKey.starts_with(rest);
  text = text.substr(0, whole_lines);

  // A checkpoint of version 1 has no line, and then the last one of its step is taken for it.
  const auto sought = position.line.empty() ? opening(position.step) + ","
                                            : std::string(before_evaluation(position.line));
  size_t lost = text.size();
  if (position.offset) {
    lost = std::min(lost, static_cast<size_t>(*position.offset));
  } else if (const size_t begin = position.step > 0 ? text.rfind(sought) : std::string::npos;
             begin != std::string::npos) {
    lost = text.find('\n', begin) + 1;
    found_ = {begin, lost};
  }
  size_t end = lost;
  for (int64_t step = position.step + 1; text.substr(end).starts_with(opening(step) + ",");
       ++step) {
    end = text.find('\n', end) + 1;
  }
  if (!rest.empty()) {
    replace(whole_lines, whole_lines + rest.size(), is_torn ? "" : std::string(rest) + "\n");
  }
  if (end > lost) {
    replace(lost, end, "");
  }
  start_ = static_cast<int64_t>(file_size(path_));
}

void MetricsFile::replace(size_t begin, size_t end, const std::string& text) {
  const std::string later(MappedFile(path_).bytes().substr(end));
  resize_file(path_, begin);
  file_.write(text + later);
}

void MetricsFile::append(const std::string& line) {
  file_.write(line + "\n");
}

void MetricsFile::amend(const std::string& line) {
  if (found_) {
    replace(found_->first, found_->second, line + "\n");
  } else {
    append(line);
  }
}

}  // namespace tessera::detail
