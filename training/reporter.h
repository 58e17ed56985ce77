#pragma once

#include <tessera/training/tensorboard.h>
#include <tessera/training/trainer.h>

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
};

/// Tells the user about a run: on the terminal, in the metrics file and in TensorBoard.
/// On ranks other than 0 it does nothing.
class Reporter {
 public:
  Reporter(const TrainOptions& options, int64_t rank);
  ~Reporter();

  void say(std::string_view line);
  void report(const StepMetrics& metrics);

 private:
  void end_progress_line();

  bool is_active_;
  bool is_terminal_;
  bool is_line_open_ = false;
  int64_t last_step_;
  std::optional<double> smoothed_ms_;
  std::optional<OutputFile> metrics_;
  std::optional<TensorBoardWriter> tensorboard_;
};

}  // namespace tessera::detail
