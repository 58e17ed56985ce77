#pragma once

#include <tessera/training/report/metrics_file.h>
#include <tessera/training/report/tensorboard.h>
#include <tessera/training/report/troubles.h>

namespace tessera::detail {

struct StepMetrics {
  int64_t step;
  double loss;
  double grad_norm;
  double learning_rate;
  double step_ms;
  double tokens_per_s;
  double peak_rss_mb;
  std::optional<double> eval_loss;
  std::optional<double> peak_gpu_mb;
  std::optional<double> mfu;
  std::optional<double> expert_load_max;
  std::optional<double> expert_load_min;
  std::optional<double> router_loss;
};

/// Where a run stands when its logs are opened.
struct LogPosition {
  int64_t step = 0;
  /// The run's name in the metrics.
  std::string run;
  /// Whether the logs may have later steps of the same run, from an earlier command.
  bool is_continued = false;
};

/// Tells the user about a run: on the terminal, in the metrics file and in TensorBoard.
/// On ranks other than 0 it does nothing. A log that fails is dropped, and `troubles` hears why.
class Reporter {
 public:
  Reporter(const TrainOptions& options, int64_t rank, Troubles& troubles);
  ~Reporter();

  /// Throws if a log cannot be opened.
  void open_logs(const LogPosition& position);
  void close_logs();

  void say(std::string_view line);
  /// On standard error.
  void note(std::string_view text);
  void report(const StepMetrics& metrics);
  /// Reports an evaluation of a step that an earlier command took. `was_evaluated` says whether
  /// that command evaluated it too.
  void report_evaluation(int64_t step, double loss, const std::string& files, bool was_evaluated);

 private:
  void print(const std::string& text);
  void end_progress_line();
  void show_progress(const StepMetrics& metrics);
  template <typename Log, typename Write>
  void write_to(std::optional<Log>& log, Write write);

  const TrainOptions& options_;
  Troubles& troubles_;
  bool is_active_;
  bool can_print_;
  bool is_terminal_;
  bool is_line_open_ = false;
  std::optional<double> smoothed_ms_;
  std::optional<MetricsFile> metrics_;
  std::optional<TensorBoardWriter> tensorboard_;
};

}  // namespace tessera::detail
