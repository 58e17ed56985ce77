#include <fmt/format.h>
#include <unistd.h>

#include <tessera/training/reporter.h>

namespace tessera::detail {
namespace {

/// Plain output has about this many lines, however long the run.
constexpr int64_t kPlainLines = 20;
constexpr int64_t kLongestSilence = 100;

std::string duration_text(double seconds) {
  const auto whole = std::llround(seconds);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace

Reporter::Reporter(const TrainOptions& options, int64_t rank)
    : is_active_(rank == 0), is_terminal_(isatty(STDOUT_FILENO) != 0), last_step_(options.steps) {
  if (is_active_ && !options.metrics.empty()) {
    metrics_.emplace(options.metrics, /*append=*/true);
  }
  if (is_active_ && !options.tensorboard.empty()) {
    tensorboard_.emplace(options.tensorboard);
  }
}

Reporter::~Reporter() {
  end_progress_line();
}

void Reporter::end_progress_line() {
  if (std::exchange(is_line_open_, false)) {
    std::fputs("\n", stdout);
    std::fflush(stdout);
  }
}

void Reporter::say(std::string_view line) {
  if (is_active_) {
    end_progress_line();
    fmt::print("{}\n", line);
    std::fflush(stdout);
  }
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
       {std::pair("eval_loss", metrics.eval_loss), std::pair("peak_gpu_mb", metrics.peak_gpu_mb),
        std::pair("mfu", metrics.mfu)}) {
    if (value) {
      values.emplace_back(name, *value);
    }
  }
  auto json = fmt::format("{{\"step\": {}", metrics.step);
  for (const auto& [name, value] : values) {
    json += fmt::format(", \"{}\": {}", name,
                        std::isfinite(value) ? fmt::format("{:.9g}", value) : "null");
    if (tensorboard_) {
      tensorboard_->add_scalar(name, value, metrics.step);
    }
  }
  if (metrics_) {
    metrics_->write(json + "}\n");
  }

  const bool is_first = !smoothed_ms_;
  const double milliseconds = 0.8 * smoothed_ms_.value_or(metrics.step_ms) + 0.2 * metrics.step_ms;
  smoothed_ms_ = milliseconds;
  const auto line = fmt::format(
      "step {:>{}}/{}  loss {:.4f}  {:.0f} tokens/s  {} left  {:.0f} MB{}", metrics.step,
      std::to_string(last_step_).size(), last_step_, metrics.loss, metrics.tokens_per_s,
      duration_text(milliseconds / 1000 * static_cast<double>(last_step_ - metrics.step)),
      metrics.peak_gpu_mb.value_or(metrics.peak_rss_mb),
      metrics.eval_loss ? fmt::format("  eval loss {:.4f}", *metrics.eval_loss) : "");
  const bool stays =
      is_first || metrics.eval_loss || metrics.step == last_step_ ||
      metrics.step % std::clamp<int64_t>(last_step_ / kPlainLines, 1, kLongestSilence) == 0;
  if (is_terminal_) {
    fmt::print("\r{}\x1b[K{}", line, stays ? "\n" : "");
    is_line_open_ = !stays;
    std::fflush(stdout);
  } else if (stays) {
    say(line);
  }
}

}  // namespace tessera::detail
