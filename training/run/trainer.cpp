#include <tessera/runtime/comm/together.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/random.h>
#include <tessera/runtime/support/error.h>
#include <tessera/training/checkpoint/checkpoint_folder.h>
#include <tessera/training/data/prepare.h>
#include <tessera/training/options/costs.h>
#include <tessera/training/report/peak_memory.h>
#include <tessera/training/report/reporter.h>
#include <tessera/training/run/capacity.h>
#include <tessera/training/run/ending.h>
#include <tessera/training/run/export_checks.h>
#include <tessera/training/run/learner.h>
#include <tessera/training/run/model_source.h>
#include <tessera/training/run/resumption.h>
#include <tessera/training/run/run_outputs.h>
#include <tessera/training/trace.h>
#include <tessera/training/trainer.h>

namespace tessera {

using namespace detail;

namespace {

using Clock = std::chrono::steady_clock;

/// A checkpoint has this note if its step was evaluated.
const char* const kEvaluated = "evaluated";

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double in_mebibytes(int64_t bytes) {
  return static_cast<double>(bytes) / (1 << 20);
}

class Trainer {
 public:
  /// Only rank 0 has `outputs`. It lets go of them when it has written them.
  Trainer(const World& world, const TrainOptions& options, const RunInputs& inputs,
          std::optional<RunOutputs>& outputs)
      : world_(world),
        options_(options),
        inputs_(inputs),
        outputs_(outputs),
        learner_(world, options),
        troubles_(world, options),
        reporter_(options, world.rank(), troubles_) {
    if (!options.checkpoint.empty()) {
      save_in(options.checkpoint);
    }
  }

  void run() {
    introduce();
    resume();
    check_export_trains(*learner_.pipelined.model, options_, inputs_, step_,
                        position_.item<int64_t>());
    open_logs();
    if (step_ < options_.steps) {
      read_batch();
      take_stock();
    } else if (const auto loss = inputs_.eval_data ? evaluate(*inputs_.eval_data) : std::nullopt) {
      reporter_.report_evaluation(step_, *loss, name_files(options_.eval_data), is_step_evaluated_);
    }
    while (step_ < options_.steps && !is_stopping_) {
      advance();
    }
    finish();
  }

 private:
  /// What the ranks share after a step. Each field is the maximum over all ranks.
  struct Stock {
    int64_t host_bytes = 0;
    int64_t gpu_bytes = 0;
    bool is_save_overdue = false;
  };

  std::string describe_layout() const {
    const auto& stages = options_.stages;
    const auto mesh = learner_.pipelined.pipeline.mesh().to_string();
    if (!stages.tp.empty()) {
      return fmt::format("pipelines of tp degrees {}", stages.tp);
    }
    return stages.pp > 1 ? fmt::format("{} x {}", stages.pp, mesh) : mesh;
  }

  void introduce() {
    const auto& model = *learner_.pipelined.model;
    int64_t count = 0;
    for (const auto& parameter : model.parameters()) {
      count += parameter.numel();
    }
    reporter_.say(
        fmt::format("{}, {} parameters, from {}, on {} (device {}, backend {}), {} sequences of {} "
                    "tokens, lr {}",
                    model.name(), count, describe_weights(options_.model), describe_layout(),
                    world_.device().str(), world_.backend(), inputs_.data.sequences(),
                    options_.sequence_length, options_.learning_rate.peak.value()));
  }

  StateDict state() {
    auto all = learner_.state();
    all["data.position"] = position_;
    return all;
  }

  void save_in(const Path& folder) {
    // The ranks have the same flags, model and data, so replicas can differ only by rounding.
    checkpointer_.emplace(
        world_, folder,
        CheckpointOptions{.keep = options_.keep, .background = true, .allows_drift = true});
  }

  void resume() {
    const auto info = checkpointer_ ? checkpointer_->load(state()) : std::nullopt;
    if (!info) {
      return;
    }
    step_ = saved_step_ = info->step;
    reporter_.say(
        fmt::format("Resumed after step {} from {}", step_, options_.checkpoint.string()));
    const auto changes = changes_since(step_, info->notes, options_, inputs_);
    for (const auto& note : changes.notes) {
      reporter_.note(note);
    }
    if (changes.has_new_data) {
      position_.zero_();
    }
    // Loading restored the saved generator, but --seed applies from here on, even if it has
    // changed.
    manual_seed(options_.seed);
    is_step_evaluated_ = info->notes.contains(kEvaluated);
  }

  void open_logs() {
    // A run that resumes after the traced steps leaves their trace as it is.
    if (!options_.trace.empty()) {
      if (std::ranges::any_of(options_.trace_steps, [&](int64_t step) { return step > step_; })) {
        trace_.emplace();
      } else {
        reporter_.note("the --trace-steps have passed, so no trace is written.");
      }
    }
    on_first_rank(world_, "open the logs", [&] {
      const auto& record = outputs_.value().record();
      reporter_.open_logs({step_, record.name, record.is_inherited});
      record.keep_in(options_.checkpoint);
    });
  }

  /// Reads the next step's batch ahead, so that all ranks learn of a read error on one of them
  /// before they start that step.
  void read_batch() {
    const auto position = position_.item<int64_t>();
    troubles_.attempt(
        [&] { batch_ = inputs_.data.batch(position, rows_at(position, inputs_.data, options_)); });
  }

  /// The one collective in which the ranks agree on whether to save and whether to stop.
  Stock take_stock() {
    const bool is_overdue =
        options_.save_minutes > 0 && seconds_since(last_save_) >= 60 * options_.save_minutes;
    std::array<int64_t, 5> worst{};
    for (const auto& other : everyone_in(world_).share(
             {troubles_.asks_to_stop(), checkpointer_ && checkpointer_->has_failed(), is_overdue,
              peak_resident_bytes(), peak_gpu_bytes(world_.device())})) {
      std::ranges::transform(worst, other, worst.begin(), std::ranges::max);
    }
    const auto [stops, save_failed, save_overdue, host_bytes, gpu_bytes] = worst;
    is_stopping_ |= stops != 0;
    if (save_failed != 0) {
      wait_for_save();
    }
    return {host_bytes, gpu_bytes, save_overdue != 0};
  }

  /// Every rank sees the failure of a save, so none need wait for the next step to stop.
  bool write_checkpoint(const std::function<void()>& write) {
    const bool succeeded = troubles_.write_together("checkpoint", write);
    is_stopping_ |= !succeeded && main_export(options_).empty();
    return succeeded;
  }

  void wait_for_save() {
    const auto step = std::exchange(saving_step_, std::nullopt);
    if (step && write_checkpoint([&] { checkpointer_.value().wait(); })) {
      saved_step_ = *step;
    }
  }

  void diverge(const std::string& cause) {
    troubles_.stop(cause + " Try a lower --lr.");
    is_stopping_ = has_diverged_ = true;
  }

  /// A step's loss is taken before its update, so only another pass over its batch shows whether
  /// the update has ruined the model.
  void check_weights() {
    if (has_diverged_ || std::exchange(checked_step_, step_) == step_) {
      return;
    }
    if (trace_) {
      trace_->record(false);
    }
    if (!last_batch_.inputs.defined()) {
      together(world_, "read the last batch", [&] {
        const int64_t start = std::max<int64_t>(position_.item<int64_t>() - options_.batch, 0);
        last_batch_ = inputs_.data.batch(start, options_.batch);
        return "";
      });
    }
    if (!learner_.has_finite_loss(last_batch_)) {
      diverge(fmt::format("step {}: after its update, the loss is not finite.", step_));
    }
  }

  void save() {
    wait_for_save();
    if (!checkpointer_ || saved_step_ == step_) {
      return;
    }
    check_weights();
    CheckpointInfo info{step_, checkpoint_notes(options_, inputs_), has_diverged_};
    info.notes[kPositionNote] = fmt::to_string(position_.item<int64_t>());
    if (is_step_evaluated_) {
      info.notes[kEvaluated] = "true";
    }
    if (write_checkpoint([&] { checkpointer_.value().save(state(), info); })) {
      saving_step_ = step_;
    }
    last_save_ = Clock::now();
  }

  /// Nothing if the run has to stop first.
  std::optional<double> evaluate(const TokenData& data) {
    double total = 0;
    int64_t targets = 0;
    for (int64_t first = 0; first < eval_sequences(data, options_); first += options_.batch) {
      TokenBatch batch;
      troubles_.attempt([&] { batch = eval_batch(data, options_, first); });
      take_stock();
      if (is_stopping_) {
        missed_evaluation_ = true;
        return std::nullopt;
      }
      total += learner_.total_loss(batch);
      targets += count_targets(batch);
    }
    if (!std::isfinite(total)) {
      diverge(fmt::format("step {}: the loss on --eval-data is not finite.", step_));
    }
    return total / static_cast<double>(targets);
  }

  StepMetrics measure(const Learner::Gradient& gradient, double learning_rate, double seconds,
                      const Stock& stock) const {
    const auto sequences = static_cast<double>(last_batch_.inputs.size(0));
    StepMetrics metrics{step_,
                        gradient.loss,
                        gradient.norm,
                        learning_rate,
                        1000 * seconds,
                        sequences * static_cast<double>(options_.sequence_length) / seconds,
                        in_mebibytes(stock.host_bytes)};
    if (world_.device().is_cuda()) {
      metrics.peak_gpu_mb = in_mebibytes(stock.gpu_bytes);
    }
    if (const auto routing = learner_.routing()) {
      metrics.expert_load_max = routing->highest_load;
      metrics.expert_load_min = routing->lowest_load;
      metrics.router_loss = routing->balancing_loss;
    }
    if (options_.peak_tflops > 0) {
      const double flops = Costs(inputs_.config, options_.sequence_length).flops() * sequences;
      metrics.mfu =
          flops / seconds / (1e12 * options_.peak_tflops * static_cast<double>(world_.size()));
    }
    return metrics;
  }

  void advance() {
    const auto start = Clock::now();
    const auto is_due = [&](int64_t period) { return period > 0 && step_ % period == 0; };
    if (trace_) {
      const bool is_traced = std::ranges::count(options_.trace_steps, step_ + 1) > 0;
      trace_->record(is_traced);
      has_traced_ |= is_traced;
    }
    const auto gradient = learner_.differentiate(batch_, step_ + 1);
    if (!std::isfinite(gradient.loss) || !std::isfinite(gradient.norm)) {
      diverge(
          fmt::format("step {}: the loss or the gradient is not finite (loss {}, gradient norm "
                      "{}). The weights were not updated.",
                      step_ + 1, gradient.loss, gradient.norm));
      return;
    }
    const double learning_rate = options_.learning_rate.at(++step_, options_.steps);
    learner_.update(learning_rate);
    position_.add_(batch_.inputs.size(0));
    last_batch_ = batch_;
    if (step_ < options_.steps) {
      read_batch();
    }
    const auto stock = take_stock();
    auto metrics = measure(gradient, learning_rate, seconds_since(start), stock);
    if (inputs_.eval_data && (is_due(options_.eval_every) || step_ == options_.steps)) {
      metrics.eval_loss = evaluate(*inputs_.eval_data);
    }
    is_step_evaluated_ = metrics.eval_loss.has_value();
    reporter_.report(metrics);
    if (!is_stopping_ && (is_due(options_.save_every) || stock.is_save_overdue)) {
      save();
    }
  }

  bool export_weights() {
    bool has_all = true;
    for (const auto& target : exports_of(options_, inputs_, *learner_.pipelined.model, outputs_)) {
      if (troubles_.write_together("export", [&] {
            write_export(learner_.pipelined, target, options_.export_options);
          })) {
        reporter_.say(fmt::format("Exported to {}", target.folder.string()));
      } else {
        has_all = false;
      }
    }
    return has_all;
  }

  /// Saves a checkpoint inside the export's folder, where nothing takes it for the finished model.
  /// Returns the folder that has the newest saved step.
  Path rescue() {
    Path folder;
    const bool has_folder = troubles_.write_together("rescue", [&] {
      std::string name;
      on_first_rank(world_, "keep the work", [&] { name = outputs_.value().make_rescue_folder(); });
      folder = main_export(options_) / everyone_in(world_).exchange("keep the work", name)[0];
      together(world_, "keep the work", [&] {
        save_in(folder);
        return "";
      });
    });
    if (has_folder) {
      save();
      wait_for_save();
    }
    return saved_step_ == step_ ? folder : options_.checkpoint;
  }

  /// Ends the run, whether or not all went well. Each output is written even if another fails.
  void finish() {
    const bool has_all_steps = step_ == options_.steps;
    const bool wants_export = !main_export(options_).empty();
    troubles_.wind_up();
    if (has_all_steps) {
      check_weights();
    }
    save();
    wait_for_save();
    // A run that stopped before the traced steps leaves an earlier trace as it is.
    if (has_traced_) {
      troubles_.write_together("trace", [&] {
        on_first_rank(world_, "check the trace's file", [&] { outputs_.value().check_trace(); });
        trace_.value().write(world_, options_.trace);
      });
    }
    const bool is_exported = wants_export && has_all_steps && !has_diverged_ && export_weights();
    const auto checkpoints =
        wants_export && !is_exported && saved_step_ != step_ ? rescue() : options_.checkpoint;
    reporter_.close_logs();
    outputs_.reset();
    if (const auto causes = troubles_.gather(!has_all_steps || missed_evaluation_);
        !causes.empty()) {
      const Ending ending{step_, saved_step_, checkpoints, is_exported, has_diverged_};
      fail_everywhere(causes + " " + describe_ending(ending, options_));
    }
  }

  const World& world_;
  const TrainOptions& options_;
  const RunInputs& inputs_;
  std::optional<RunOutputs>& outputs_;
  Learner learner_;
  /// Declared after `learner_`, since it defers signals, and a signal during the loading of a model
  /// should end the process at once.
  Troubles troubles_;
  Reporter reporter_;
  std::optional<Checkpointer> checkpointer_;
  std::optional<Trace> trace_;
  /// The batch of the next step, and that of the last.
  TokenBatch batch_;
  TokenBatch last_batch_;
  /// How many sequences have been used.
  at::Tensor position_ = at::zeros({}, at::kLong);
  Clock::time_point last_save_ = Clock::now();

  // These are the same on every rank.
  int64_t step_ = 0;
  int64_t saved_step_ = 0;
  int64_t checked_step_ = 0;
  std::optional<int64_t> saving_step_;
  bool is_step_evaluated_ = false;
  bool has_traced_ = false;
  bool is_stopping_ = false;
  bool has_diverged_ = false;
  bool missed_evaluation_ = false;
};

/// All that can be refused is refused before the model is loaded, which may take minutes.
void check_and_train(const World& world, const TrainOptions& options, const RunInputs& inputs) {
  check_ranks_have_same_run(world, options, inputs);
  std::optional<RunOutputs> outputs;
  together(world, "fit the job in memory", [&] {
    check_fits_in_memory(world, options, inputs.config);
    return "";
  });
  on_first_rank(world, "claim the outputs", [&] {
    outputs.emplace(options, inputs);
    if (const auto saved = newest_manifest(options.checkpoint)) {
      changes_since(saved->info.step, saved->info.notes, options, inputs);
    }
  });
  manual_seed(options.seed);
  Trainer(world, options, inputs, outputs).run();
}

}  // namespace

void train(const World& world, const TrainOptions& given) {
  const auto options = completed(given);
  check_options(options);
  const RunInputs inputs(options);
  if (world.rank() == 0) {
    note_skipped_files(options.data);
    note_skipped_files(options.eval_data);
  }
  try {
    check_and_train(world, options, inputs);
  } catch (const std::exception& error) {
    explain_if_out_of_memory(error, options, inputs.config);
    throw;
  }
}

}  // namespace tessera
