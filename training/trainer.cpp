#include <csignal>
#include <fstream>

#include <ATen/DeviceAccelerator.h>
#include <c10/util/ScopeExit.h>

#include <tessera/dtensor/comm/world_state.h>
#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/support/random.h>
#include <tessera/training/checkpoint.h>
#include <tessera/training/costs.h>
#include <tessera/training/flags.h>
#include <tessera/training/learner.h>
#include <tessera/training/reporter.h>
#include <tessera/training/token_data.h>
#include <tessera/training/token_file.h>
#include <tessera/training/trace.h>
#include <tessera/training/trainer.h>

namespace tessera {

using namespace detail;

namespace {

using Clock = std::chrono::steady_clock;

std::atomic<int> stop_signal = 0;

double in_mebibytes(int64_t bytes) {
  return static_cast<double>(bytes) / (1 << 20);
}

/// `getrusage` would count the process that started this one, if that was larger.
int64_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  int64_t kibibytes = 0;
  status >> kibibytes;
  return 1024 * kibibytes;
}

/// The stop signal, and the peak bytes on the host and on the GPU.
std::array<int64_t, 3> worst_of_all_ranks(const World& world) {
  const auto device = world.device();
  const int64_t gpu_bytes =
      device.is_cuda() ? at::accelerator::getDeviceStats(device.index()).allocated_bytes[0].peak
                       : 0;
  std::array<int64_t, 3> worst{};
  for (const auto& other :
       everyone_in(world).share({stop_signal, peak_resident_bytes(), gpu_bytes})) {
    std::ranges::transform(worst, other, worst.begin(), std::ranges::max);
  }
  return worst;
}

class Trainer {
 public:
  Trainer(const World& world, const TrainOptions& options)
      : world_(world),
        options_(options),
        reporter_(options, world.rank()),
        learner_(world, options),
        model_(*learner_.pipelined.model),
        data_(open_data(options.data, options, model_.vocab_size(), options.shuffle)) {
    if (!options.checkpoint.empty()) {
      checkpointer_.emplace(world, options.checkpoint,
                            CheckpointOptions{options.keep, /*background=*/true});
    }
    if (!options.eval_data.empty()) {
      eval_data_ = open_data(options.eval_data, options, model_.vocab_size(), /*shuffles=*/false);
    }
    // Better to learn now than after the last step.
    if (!options.export_folder.empty() && world.rank() == 0) {
      make_folder(options.export_folder);
    }
  }

  void run() {
    introduce();
    resume();
    prepare_trace();
    int signal = 0;
    while (step_ < options_.steps && signal == 0) {
      signal = advance();
    }
    save_and_wait();
    if (trace_) {
      trace_->write(world_, options_.trace);
    }
    if (step_ < options_.steps) {
      TESSERA_CHECK(checkpointer_,
                    "stopped by signal {} after step {}. Without --checkpoint, nothing was saved.",
                    signal, step_);
      reporter_.say(fmt::format(
          "Stopped by signal {}. Step {} is saved, and the same command goes on from it.", signal,
          step_));
    } else if (!options_.export_folder.empty()) {
      models::export_model(learner_.pipelined, options_.export_folder, options_.model);
      reporter_.say(fmt::format("Exported to {}", options_.export_folder.string()));
    }
  }

 private:
  std::string describe_layout() const {
    const auto& stages = options_.stages;
    const auto mesh = learner_.pipelined.pipeline.mesh().to_string();
    if (!stages.tp.empty()) {
      return fmt::format("pipelines of tp degrees {}", stages.tp);
    }
    return stages.pp > 1 ? fmt::format("{} x {}", stages.pp, mesh) : mesh;
  }

  void introduce() {
    int64_t count = 0;
    for (const auto& parameter : model_.parameters()) {
      count += parameter.numel();
    }
    reporter_.say(
        fmt::format("{}, {} parameters, on {} (device {}, backend {}), {} sequences of {} tokens",
                    model_.name(), count, describe_layout(), world_.device().str(),
                    world_.backend(), data_.sequences(), options_.sequence_length));
    for (const auto& path : {options_.data, options_.eval_data}) {
      if (!path.empty() && world_.rank() == 0) {
        for (const auto& oddity : text_oddities(path, options_.model)) {
          reporter_.say("Note: " + oddity);
        }
      }
    }
  }

  StateDict state() {
    auto all = learner_.state();
    all["data.position"] = position_;
    return all;
  }

  void resume() {
    const auto info = checkpointer_ ? checkpointer_->load(state()) : std::nullopt;
    if (!info) {
      return;
    }
    step_ = saved_step_ = info->step;
    reporter_.say(
        fmt::format("Resumed after step {} from {}", step_, options_.checkpoint.string()));
    for (const auto& [flag, value] : checkpoint_notes(options_)) {
      if (const auto saved = info->notes.find(flag);
          saved != info->notes.end() && saved->second != value) {
        reporter_.say(fmt::format("Note: --{} was {}, and is now {}.", flag, saved->second, value));
      }
    }
    if (step_ > options_.steps) {
      reporter_.say(
          fmt::format("Note: that is past --steps ({}). The weights stay those of step {}.",
                      options_.steps, step_));
    }
    // The flags govern from here on, as the note says.
    random_state().seed = options_.seed;
  }

  void save() {
    if (checkpointer_ && std::exchange(saved_step_, step_) != step_) {
      checkpointer_->save(state(), {step_, checkpoint_notes(options_)});
    }
  }

  void save_and_wait() {
    save();
    if (checkpointer_) {
      checkpointer_->wait();
    }
  }

  /// A run that resumes after the traced steps leaves their trace as it is.
  void prepare_trace() {
    const auto is_ahead = [&](int64_t step) { return step > step_; };
    if (options_.trace.empty()) {
      return;
    }
    if (step_ > 0 && std::ranges::none_of(options_.trace_steps, is_ahead)) {
      reporter_.say("Note: the --trace-steps have passed, so no trace is written.");
      return;
    }
    trace_.emplace();
    if (world_.rank() == 0) {
      const OutputFile writable(options_.trace, /*append=*/true);
    }
  }

  /// A bad token stops the run, but the steps before it are good.
  TokenBatch next_batch() {
    try {
      return data_.batch(position_.item<int64_t>(), options_.batch);
    } catch (const c10::Error&) {
      save_and_wait();
      throw;
    }
  }

  double evaluate(const TokenData& data) {
    double total = 0;
    int64_t targets = 0;
    for_each_eval_batch(data, options_, [&](const TokenBatch& batch) {
      total += learner_.total_loss(batch);
      targets += count_targets(batch);
    });
    return total / static_cast<double>(targets);
  }

  /// Takes one step. Returns the signal that asks the run to stop, if any rank has had one.
  int advance() {
    const auto start = Clock::now();
    const auto is_due = [&](int64_t period) { return period > 0 && step_ % period == 0; };
    const auto batch = next_batch();
    ++step_;
    if (trace_) {
      trace_->record(std::ranges::count(options_.trace_steps, step_) > 0);
    }
    const auto [loss, norm] = learner_.differentiate(batch, step_);
    if (!std::isfinite(loss) || !std::isfinite(norm)) {
      if (checkpointer_) {
        checkpointer_->wait();
      }
      fail(
          "step {}: the loss or the gradient is not finite (loss {}, gradient norm {}). The "
          "weights were not updated. Try a lower --lr.",
          step_, loss, norm);
    }
    const double learning_rate = options_.learning_rate.at(step_, options_.steps);
    learner_.update(learning_rate);
    position_.add_(options_.batch);

    const auto [signal, host_bytes, gpu_bytes] = worst_of_all_ranks(world_);
    const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
    StepMetrics metrics{step_,
                        loss,
                        norm,
                        learning_rate,
                        1000 * seconds,
                        static_cast<double>(batch.inputs.numel()) / seconds,
                        in_mebibytes(host_bytes)};
    if (world_.device().is_cuda()) {
      metrics.peak_gpu_mb = in_mebibytes(gpu_bytes);
    }
    if (options_.peak_tflops > 0) {
      const double flops = Costs(model_.config(), options_.sequence_length).flops() *
                           static_cast<double>(options_.batch);
      metrics.mfu =
          flops / seconds / (1e12 * options_.peak_tflops * static_cast<double>(world_.size()));
    }
    if (eval_data_ && (is_due(options_.eval_every) || step_ == options_.steps)) {
      metrics.eval_loss = evaluate(*eval_data_);
    }
    reporter_.report(metrics);
    if (is_due(options_.save_every)) {
      save();
    }
    return static_cast<int>(signal);
  }

  const World& world_;
  const TrainOptions& options_;
  Reporter reporter_;
  Learner learner_;
  const models::LanguageModelImpl& model_;
  TokenData data_;
  std::optional<TokenData> eval_data_;
  std::optional<Checkpointer> checkpointer_;
  std::optional<Trace> trace_;
  int64_t step_ = 0;
  int64_t saved_step_ = 0;
  /// How many sequences have been used.
  at::Tensor position_ = at::zeros({}, at::kLong);
};

}  // namespace

void train(const World& world, const TrainOptions& options) {
  check_options(options);
  check_same_flags(world, options);
  manual_seed(options.seed);
  Trainer trainer(world, options);
  stop_signal = 0;
  const auto on_signal = [](int number) { stop_signal = number; };
  const auto restore = c10::make_scope_exit(
      [interrupt = std::signal(SIGINT, on_signal), terminate = std::signal(SIGTERM, on_signal)] {
        std::signal(SIGINT, interrupt);
        std::signal(SIGTERM, terminate);
      });
  trainer.run();
}

}  // namespace tessera
