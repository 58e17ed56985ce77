#include <fmt/format.h>
#include <unistd.h>

#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/job/terminal.h>
#include <tessera/training/report/reporter.h>

namespace tessera::detail {
namespace {

/// Plain output has about this many lines, however long the run.
constexpr int64_t kPlainLines = 20;
constexpr int64_t kLongestSilence = 100;

std::string duration_text(double seconds) {
  const auto whole = std::llround(seconds);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string json_number(double value) {
  return std::isfinite(value) ? fmt::format("{:.9g}", value) : "null";
}

}  // namespace

Reporter::Reporter(const TrainOptions& options, int64_t rank, Troubles& troubles)
    : options_(options),
      troubles_(troubles),
      is_active_(rank == 0),
      can_print_(is_active_),
      is_terminal_(isatty(STDOUT_FILENO) != 0) {}

Reporter::~Reporter() {
  if (is_line_open_) {
    std::fputs("\n", stdout);
    std::fflush(stdout);
  }
}

std::optional<int64_t> Reporter::open_logs(const LogPosition& position) {
  last_line_ = position.line;
  if (!options_.metrics.empty()) {
    metrics_.emplace(options_.metrics, position);
  }
  if (!options_.tensorboard.empty()) {
    tensorboard_.emplace(options_.tensorboard, position.step + 1);
  }
  return metrics_ ? std::optional(metrics_->start()) : std::nullopt;
}

void Reporter::close_logs() {
  end_progress_line();
  metrics_.reset();
  tensorboard_.reset();
}

template <typename Log, typename Write>
void Reporter::write_to(std::optional<Log>& log, Write write) {
  if (const auto failure = log ? failure_of([&] { write(log.value()); }) : ""; !failure.empty()) {
    log.reset();
    end_progress_line();
    troubles_.output_failed(Log::kName, failure);
  }
}

void Reporter::print(const std::string& text) {
  if (!can_print_ || (std::fputs(text.c_str(), stdout) >= 0 && std::fflush(stdout) == 0)) {
    return;
  }
  can_print_ = false;
  if (errno == EPIPE) {
    troubles_.pipe_closed();
  } else {
    troubles_.output_failed("standard output",
                            fmt::format("cannot write standard output: {}.", std::strerror(errno)));
  }
}

void Reporter::end_progress_line() {
  if (std::exchange(is_line_open_, false)) {
    print("\n");
  }
}

void Reporter::say(std::string_view line) {
  end_progress_line();
  print(printable(line) + "\n");
}

void Reporter::note(std::string_view text) {
  if (is_active_) {
    end_progress_line();
    tell_user("Note: " + printable(text));
  }
}

void Reporter::report_evaluation(int64_t step, double loss) {
  const auto line = MetricsFile::with_eval_loss(
      last_line_.empty() ? MetricsFile::opening(step) : last_line_, json_number(loss));
  // The file's line can be replaced, but an event cannot.
  write_to(metrics_, [&](auto& log) { last_line_.empty() ? log.append(line) : log.amend(line); });
  if (last_line_.find("eval_loss") == std::string::npos) {
    write_to(tensorboard_, [&](auto& log) { log.add_scalar("eval_loss", loss, step); });
  }
  say(fmt::format("step {0}/{0}  eval loss {1:.4f}", step, loss));
}

void Reporter::report(const StepMetrics& metrics) {
  if (!is_active_) {
    return;
  }
  std::vector<std::pair<const char*, double>> values{{"loss", metrics.loss},
                                                     {"grad_norm", metrics.grad_norm},
                                                     {"lr", metrics.learning_rate},
                                                     {"step_ms", metrics.step_ms},
                                                     {"tokens_per_s", metrics.tokens_per_s},
                                                     {"peak_rss_mb", metrics.peak_rss_mb}};
  for (const auto& [name, value] :
       {std::pair("peak_gpu_mb", metrics.peak_gpu_mb), std::pair("mfu", metrics.mfu),
        std::pair("eval_loss", metrics.eval_loss)}) {
    if (value) {
      values.emplace_back(name, *value);
    }
  }
  last_line_ = MetricsFile::opening(metrics.step);
  for (const auto& value : values) {
    last_line_ += fmt::format(", \"{}\": {}", value.first, json_number(value.second));
    write_to(tensorboard_,
             [&](auto& log) { log.add_scalar(value.first, value.second, metrics.step); });
  }
  last_line_ += "}";
  write_to(metrics_, [&](auto& log) { log.append(last_line_); });
  show_progress(metrics);
}

void Reporter::show_progress(const StepMetrics& metrics) {
  const int64_t last_step = options_.steps;
  const bool is_first = !smoothed_ms_;
  const double milliseconds = 0.8 * smoothed_ms_.value_or(metrics.step_ms) + 0.2 * metrics.step_ms;
  smoothed_ms_ = milliseconds;
  const auto line = fmt::format(
      "step {:>{}}/{}  loss {:.4f}  {:.0f} tokens/s  {} left  {:.0f} MB{}", metrics.step,
      std::to_string(last_step).size(), last_step, metrics.loss, metrics.tokens_per_s,
      duration_text(milliseconds / 1000 * static_cast<double>(last_step - metrics.step)),
      metrics.peak_gpu_mb.value_or(metrics.peak_rss_mb),
      metrics.eval_loss ? fmt::format("  eval loss {:.4f}", *metrics.eval_loss) : "");
  const bool stays =
      is_first || metrics.eval_loss || metrics.step == last_step ||
      metrics.step % std::clamp<int64_t>(last_step / kPlainLines, 1, kLongestSilence) == 0;
  if (is_terminal_) {
    print(fmt::format("\r{}\x1b[K{}", line, stays ? "\n" : ""));
    is_line_open_ = !stays && can_print_;
  } else if (stays) {
    say(line);
  }
}

}  // namespace tessera::detail
