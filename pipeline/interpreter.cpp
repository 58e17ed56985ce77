#include <tessera/dtensor/differentiable.h>
#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/io/shards.h>
#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/tensor/access.h>
#include <tessera/pipeline/interpreter.h>
#include <tessera/plans/autocast.h>
#include <tessera/plans/boundary.h>
#include <tessera/plans/gradient_sync.h>
#include <tessera/plans/parameters.h>

namespace tessera::detail {

Interpreter::Interpreter(const Stages& stages, Mailbox& mailbox, at::Tensor inputs,
                         at::Tensor targets, BatchPart rows, const LossFunction& loss)
    : stages_(stages),
      mailbox_(mailbox),
      inputs_(std::move(inputs)),
      targets_(std::move(targets)),
      rows_(rows),
      micro_batches_(std::min(stages.micro_batches, rows.samples)),
      loss_(loss),
      random_key_(next_random_key()),
      total_(at::zeros({}, at::dtype(at::kDouble).device(mailbox.mesh().world().device()))) {}

/// That of the tensor that `action` takes.
int64_t Interpreter::label_of(const Action& action) const {
  return 2 * (action.stage * micro_batches_ + action.micro_batch) +
         (action.kind == Action::Kind::Forward ? 0 : 1);
}

BatchPart Interpreter::rows_of(int64_t micro_batch) const {
  const int64_t begin = rows_.samples * micro_batch / micro_batches_;
  return {rows_.first_sample + begin, rows_.samples * (micro_batch + 1) / micro_batches_ - begin};
}

at::Tensor Interpreter::micro_batch_of(const at::Tensor& batch, int64_t micro_batch) const {
  const auto rows = rows_of(micro_batch);
  return shard_batch(batch.narrow(0, rows.first_sample, rows.samples),
                     mailbox_.mesh()[{"dp_replicate", "dp_shard"}]);
}

at::Tensor Interpreter::compute(const Action& action, at::Tensor activation) const {
  const Autocast autocast(mailbox_.mesh().world().device(), stages_.options.dtype);
  const auto inputs = micro_batch_of(inputs_, action.micro_batch);
  const auto rows = rows_of(action.micro_batch);
  // A copy, since a segment may write to what it is given.
  activation = action.stage == 0 ? inputs.clone() : activation.clone();
  for (size_t segment = stages_.starts[action.stage]; segment < stages_.starts[action.stage + 1];
       ++segment) {
    const auto stream = segment_stream(random_key_, segment, rows);
    activation = stages_.chain[segment].forward(activation, inputs);
  }
  if (action.stage + 1 == stages_.count()) {
    const auto stream = segment_stream(random_key_, stages_.chain.size(), rows);
    activation = loss_(activation, micro_batch_of(targets_, action.micro_batch));
    TESSERA_CHECK(activation.dim() == 0, "Pipeline: the loss must be one number, but has shape {}.",
                  activation.sizes().vec());
  }
  forget_shared_boundary();
  return activation;
}

void Interpreter::forward(const Action& action, bool trains, const Tensors& rehearsed) {
  Flight flight;
  if (action.stage > 0) {
    const int64_t label = label_of(action);
    flight.input = mailbox_.receive(stages_.mesh_of(action.stage - 1), label,
                                    rehearsed.empty() ? at::Tensor() : rehearsed.at(label));
    flight.input.tensor.requires_grad_(trains && flight.input.wants_gradient);
  }
  const bool defers = trains && stages_.options.recompute;
  if (defers) {
    flight.generators.emplace(mailbox_.mesh().world().device());
    flight.module.emplace(*stages_.module);
  }
  const at::AutoGradMode records(trains && !defers);
  const auto output = compute(action, flight.input.tensor);
  if (const Action next{action.kind, action.stage + 1, action.micro_batch};
      next.stage < stages_.count()) {
    mailbox_.send(
        stages_.mesh_of(next.stage), label_of(next), output, std::nullopt,
        defers ? output.is_floating_point() || output.is_complex() : output.requires_grad());
  } else {
    total_ = total_ + local_values(output).detach();
  }
  if (trains) {
    flight.output = output;
    flights_[{action.stage, action.micro_batch}] = std::move(flight);
  }
}

void Interpreter::backward(const Action& action) {
  auto flight = std::move(flights_.extract({action.stage, action.micro_batch}).mapped());
  const auto& input = flight.input.tensor;
  const bool is_last = action.stage + 1 == stages_.count();
  const at::AutoGradMode records(true);
  if (flight.generators && flight.module) {
    const auto replayed = flight.generators->replay();
    flight.module->repeat([&] { flight.output = compute(action, input); });
  }
  const auto seed =
      is_last ? at::Tensor()
              : mailbox_.receive(stages_.mesh_of(action.stage + 1), label_of(action), flight.output)
                    .tensor;
  if (flight.output.requires_grad() && (is_last || seed.defined())) {
    flight.output.backward(seed);
  }
  if (const Action next{action.kind, action.stage - 1, action.micro_batch}; next.stage >= 0) {
    const auto gradient = input.grad().defined()
                              ? conform(input.grad(), spec_on(input, mailbox_.mesh()), "pipeline")
                              : at::Tensor();
    mailbox_.send(stages_.mesh_of(next.stage), label_of(next), gradient, flight.input.source);
  }
}

Tensors Interpreter::rehearse() const {
  const at::NoGradGuard no_grad;
  Tensors expected(2 * stages_.count() * micro_batches_);
  for (Action action{Action::Kind::Forward, 0, 0}; action.micro_batch < micro_batches_;
       ++action.micro_batch) {
    at::Tensor activation;
    for (action.stage = 0; action.stage + 1 < stages_.count();) {
      activation = compute(action, activation);
      ++action.stage;
      // Only its spec and dtype are needed.
      expected[label_of(action)] = wrap(c10::make_intrusive<TensorState>(
          at::empty({0}, activation.options()), spec_on(activation, mailbox_.mesh())));
    }
  }
  return expected;
}

at::Tensor Interpreter::run(bool trains, const Tensors& rehearsed) {
  const auto schedule = stages_.options.schedule(stages_.meshes, stages_.count(), micro_batches_);
  TESSERA_CHECK(std::ssize(schedule.actions) == stages_.meshes &&
                    schedule.stages == stages_.count() && schedule.micro_batches == micro_batches_,
                "Pipeline: the schedule must be for {} meshes, {} stages and {} micro-batches.",
                stages_.meshes, stages_.count(), micro_batches_);
  schedule.check();
  has_begun_ = true;
  const auto& actions = schedule.actions[mailbox_.own() - stages_.first_mesh];
  for (const auto& action : actions) {
    if (action.kind == Action::Kind::Forward) {
      forward(action, trains, rehearsed);
    } else if (trains) {
      std::optional<NoGradientSync> no_sync;
      if (&action != &actions.back() && !stages_.reduces_each_pass) {
        no_sync.emplace();
      }
      backward(action);
    }
  }
  // The last action ran no backward pass if its stage is frozen.
  if (trains) {
    finish_gradient_sync(mailbox_.mesh());
  }
  return total_;
}

}  // namespace tessera::detail
