#include <algorithm>
#include <charconv>

#include <tessera/runtime/support/error.h>
#include <tessera/training/report/metrics_file.h>

namespace tessera::detail {
namespace {

bool has_field(std::string_view line, std::string_view name) {
  return line.find(fmt::format(", \"{}\": ", name)) != std::string_view::npos;
}

}  // namespace

MetricsFile::MetricsFile(const Path& path, const std::string& run)
    : file_(path), run_field_(fmt::format(", \"run\": \"{}\"", run)) {
  if (!file_.is_regular()) {
    return;
  }
  const MappedFile mapped(path);
  auto rest = mapped.bytes();
  for (size_t end = rest.find('\n'); end != std::string_view::npos; end = rest.find('\n')) {
    const auto line = rest.substr(0, end);
    if (line.starts_with(kOpening) && line.find(run_field_) != std::string_view::npos) {
      int64_t step = 0;
      std::from_chars(line.data() + kOpening.size(), line.data() + line.size(), step);
      last_earlier_step_ = std::max(last_earlier_step_, step);
    }
    rest.remove_prefix(end + 1);
  }
  if (rest.empty()) {
    return;
  }
  if (!rest.ends_with('}') && (rest.starts_with(kOpening) || kOpening.starts_with(rest))) {
    file_.truncate(mapped.bytes().size() - rest.size());
  } else {
    file_.append("\n");
  }
}

std::string MetricsFile::opening(int64_t step) const {
  return fmt::format("{}{}{}", kOpening, step, run_field_);
}

std::vector<MetricsFile::Line> MetricsFile::earlier_lines(int64_t step) const {
  std::vector<Line> lines;
  if (step <= last_earlier_step_) {
    file_.check_in_place();
    const MappedFile mapped(file_.path());
    const auto text = mapped.bytes();
    const auto sought = opening(step);
    for (size_t at = text.find(sought); at != std::string_view::npos;
         at = text.find(sought, at + 1)) {
      lines.push_back({at, std::string(text.substr(at, text.find('\n', at) - at))});
    }
  }
  return lines;
}

void MetricsFile::replace(const Line& line, std::string text) {
  // Padding keeps the file from shrinking, so that one write does it all. A kill between a
  // truncation and a write would lose the lines that follow.
  if (text.size() <= line.text.size()) {
    text.resize(line.text.size(), ' ');
  } else {
    text += MappedFile(file_.path()).bytes().substr(line.offset + line.text.size());
  }
  file_.overwrite(line.offset, text);
}

void MetricsFile::write_step(int64_t step, const std::string& fields) {
  const auto text = opening(step) + fields + "}";
  for (const auto& line : earlier_lines(step)) {
    if (has_field(line.text, "loss")) {
      replace(line, text);
      return;
    }
  }
  file_.append(text + "\n");
}

void MetricsFile::write_evaluation(int64_t step, const std::string& eval_loss,
                                   const std::string& fields) {
  const auto lines = earlier_lines(step);
  const auto result = ", \"eval_loss\": " + eval_loss;
  const auto has_result = [&](const Line& line) {
    return line.text.find(result + "}") != std::string::npos ||
           line.text.find(result + ",") != std::string::npos;
  };
  if (std::ranges::any_of(lines, has_result)) {
    return;
  }
  const auto added = result + fields + "}";
  if (!lines.empty() && !has_field(lines[0].text, "eval_loss")) {
    replace(lines[0], lines[0].text.substr(0, lines[0].text.rfind('}')) + added);
  } else {
    file_.append(opening(step) + added + "\n");
  }
}

}  // namespace tessera::detail
