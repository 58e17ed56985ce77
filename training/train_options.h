#pragma once

#include <tessera/models/hugging_face.h>
#include <tessera/training/token_data.h>

namespace tessera {

enum class ScheduleKind : uint8_t { GPipe, OneFOneB, Interleaved, ZeroBubble, ZeroBubbleV };

/// The pipeline flags of `tessera train`. Each list has an entry for each pipeline, or is empty.
struct StageOptions {
  int64_t pp = 1;
  ScheduleKind schedule = ScheduleKind::OneFOneB;
  /// The stages of each rank under the interleaved schedule.
  int64_t virtual_stages = 2;
  bool recompute_output = false;
  /// The tensor-parallel degree of each stage.
  std::vector<std::vector<int64_t>> tp;
  /// The blocks of each stage. By default they are dealt evenly.
  std::vector<std::vector<int64_t>> blocks;
  std::vector<std::vector<std::vector<int64_t>>> ranks;
  /// Sequences a step. By default they are dealt evenly.
  std::vector<int64_t> batches;
  std::vector<int64_t> micro_batches;
};

enum class OptimizerKind : uint8_t { AdamW, Adam, Sgd, Muon };

/// 2e-5 for the weights in a folder, which a higher rate would ruin, and 1e-3 for new ones.
double default_learning_rate(const std::filesystem::path& model);

struct LearningRateSchedule {
  enum class Decay : uint8_t { Constant, Cosine, Linear };

  /// The rate of `step`, counted from 1. It rises linearly to the peak at step `warmup`. The next
  /// step has the peak too, and from there it decays towards the floor, which step `last_step` + 1
  /// would have.
  double at(int64_t step, int64_t last_step) const;

  /// `train` fills in the default for its model.
  std::optional<double> peak;
  int64_t warmup = 0;
  Decay decay = Decay::Constant;
  double floor = 0;
};

/// The flags of `tessera train`, which docs/training.md explains. An empty path turns its feature
/// off.
struct TrainOptions {
  std::filesystem::path model = "tiny";
  DataFiles data;
  int64_t steps = 100;
  int64_t batch = 8;
  int64_t sequence_length = 128;
  int64_t micro_batches = 1;
  bool shuffle = true;
  uint64_t seed = 0;

  ParallelDims dims;
  StageOptions stages;
  models::PlanOptions plan;
  c10::ScalarType dtype = c10::kFloat;

  OptimizerKind optimizer = OptimizerKind::AdamW;
  LearningRateSchedule learning_rate;
  double weight_decay = 0;
  double clip = 1;
  double qk_clip = 100;

  std::filesystem::path checkpoint;
  int64_t save_every = 0;
  int64_t keep = 3;
  std::filesystem::path export_folder;

  DataFiles eval_data;
  int64_t eval_every = 0;
  /// Zero evaluates all the data.
  int64_t eval_batches = 0;
  std::filesystem::path metrics;
  /// Of one device. Zero leaves MFU out of the metrics.
  double peak_tflops = 0;
  std::filesystem::path tensorboard;
  std::filesystem::path trace;
  std::vector<int64_t> trace_steps{2};

  /// A save follows the first step that ends this long after the last save. Zero turns that off.
  double save_minutes = 15;
  /// A resumed run may have other data, or another order of it.
  bool allows_new_data = false;
  /// The export may replace a model that this run did not write.
  bool overwrites = false;
  /// The file that these options came from, if any. It is not read, but no output may replace it.
  std::filesystem::path config_file;

  /// A folder, or "bytes". By default the model's own, or bytes if it has none.
  std::filesystem::path tokenizer;
  std::string encoding = "utf-8";
  /// If positive, the run ends after this many passes over the data, and not at `steps`.
  double epochs = 0;
  /// `sequence_length` rises to that of the longest example that may not be split, and falls to the
  /// model's positions if it has fewer.
  bool fits_longest_example = false;

  models::TuningOptions tuning;
  std::filesystem::path export_adapter;
  models::ExportOptions export_options;

  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  /// Patterns, as `freeze` takes them, for the parameters that get no weight decay.
  std::vector<std::string> no_decay;

  /// The weight of the experts' balancing loss. By default it is the config's for new weights or
  /// under "output_router_logits", and otherwise 0.
  std::optional<double> router_loss;
};

}  // namespace tessera
