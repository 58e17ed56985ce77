#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/extension.h>
#include <tessera/plans/extension.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/generators.h>
#include <tessera/runtime/support/memory_meter.h>
#include <tessera/training/explain.h>
#include <tessera/training/run/learner.h>
#include <tessera/training/run/stages.h>

namespace tessera {

Explanation detail::observe(const World& world, const StepBuilder& build) {
  MemoryMeter meter;
  const auto shapes_only = is_dry_run(world) ? skip_values() : nullptr;
  const auto step = build(world);
  // The first step makes the optimizer's state, and teaches FSDP what to gather ahead.
  step.run();
  meter.restart();
  const CollectiveRecorder recorder;
  step.run();

  Explanation result{
      .collectives = recorder.collectives(),
      .fallbacks = recorder.fallbacks(),
      .unplanned = recorder.unplanned(),
      .memory = {
          .optimizer = meter.now(), .activations = meter.forward_growth(), .peak = meter.peak()}};
  for (const auto& [name, tensor] : distinct_parameters(*step.model)) {
    const auto bytes = static_cast<int64_t>(local_values(tensor).nbytes());
    result.parameters.push_back(
        {name,
         is_distributed_tensor(tensor)
             ? DistributedTensor(tensor).describe()
             : fmt::format("{} {} plain", c10::toString(tensor.scalar_type()),
                           tensor.sizes().vec()),
         bytes});
    result.memory.parameters += bytes;
    result.memory.gradients += tensor.requires_grad() ? bytes : 0;
    result.memory.optimizer -= tensor.grad().defined() ? 2 * bytes : bytes;
  }
  return result;
}

StepBuilder detail::step_of(const TrainOptions& options) {
  return [&options](const World& world) -> TrainingStep {
    const auto learner = std::make_shared<Learner>(world, options);
    // One expanded row, so that the batch counts as little memory: a real rank keeps only its own
    // rows.
    const auto tokens =
        at::zeros({1, options.sequence_length}, at::kLong).expand({options.batch, -1});
    return {learner->pipelined.pipeline.stage().shared_from_this(), [=, &options] {
              learner->differentiate({tokens, tokens}, /*step=*/1);
              learner->update(options.learning_rate.at(/*step=*/1, /*last_step=*/1));
            }};
  };
}

Explanation explain(int64_t ranks, const StepBuilder& build, int64_t rank) {
  TESSERA_CHECK(rank >= 0 && rank < ranks, "explain: a world of {} has no rank {}.", ranks, rank);
  const detail::ScopedValue undisturbed(detail::random_state(), detail::random_state());
  const auto plain_undisturbed = detail::GeneratorStates::keep(at::kCPU);
  return detail::observe(detail::dry_run_world(rank, ranks), build);
}

Explanation explain(const TrainOptions& options, int64_t rank) {
  return explain(detail::count_ranks(options), detail::step_of(options), rank);
}

}  // namespace tessera
