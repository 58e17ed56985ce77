#include <fmt/format.h>
#include <nlohmann/json.hpp>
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

void Reporter::open_logs(const LogPosition& position) {
  if (!options_.metrics.empty()) {
    metrics_.emplace(options_.metrics, position.run);
  }
  if (!options_.tensorboard.empty()) {
    auto& events = tensorboard_.emplace(options_.tensorboard);
    // The start mark makes TensorBoard hide earlier files' later steps. That is right only if those
    // are this run's own, which it will take again.
    if (position.step < options_.steps && (position.is_continued || !events.has_earlier_files())) {
      events.mark_start(position.step + 1);
    }
  }
}

template <typename Log, typename Write>
void Reporter::write_to(std::optional<Log>& log, Write write) {
  if (const auto failure = log ? failure_of([&] { write(log.value()); }) : ""; !failure.empty()) {
    log.reset();
    end_progress_line();
    troubles_.output_failed(Log::kName, failure);
  }
}

void Reporter::close_logs() {
  end_progress_line();
  const auto check = [](const auto& log) { log.check_in_place(); };
  write_to(metrics_, check);
  write_to(tensorboard_, check);
  metrics_.reset();
  tensorboard_.reset();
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

void Reporter::report_evaluation(int64_t step, double loss, const std::string& files,
                                 bool was_evaluated) {
  const auto data =
      nlohmann::json(files).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  write_to(metrics_, [&](auto& log) {
    log.write_evaluation(step, json_number(loss), ", \"eval_data\": " + data);
  });
  // An event cannot say which data it is for, so a step gets only one.
  if (!was_evaluated) {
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
        std::pair("expert_load_max", metrics.expert_load_max),
        std::pair("expert_load_min", metrics.expert_load_min),
        std::pair("router_loss", metrics.router_loss), std::pair("eval_loss", metrics.eval_loss)}) {
    if (value) {
      values.emplace_back(name, *value);
    }
  }
  std::string fields;
  for (const auto& value : values) {
    fields += fmt::format(", \"{}\": {}", value.first, json_number(value.second));
    write_to(tensorboard_,
             [&](auto& log) { log.add_scalar(value.first, value.second, metrics.step); });
  }
  write_to(metrics_, [&](auto& log) { log.write_step(metrics.step, fields); });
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
