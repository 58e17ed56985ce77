#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/extension.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/tensor/access.h>
#include <tessera/dtensor/torch_hooks/split_batch.h>
#include <tessera/pipeline/interpreter.h>
#include <tessera/plans/autocast.h>
#include <tessera/plans/boundary.h>
#include <tessera/plans/gradient_sync.h>
#include <tessera/plans/gradients/parameters.h>
#include <tessera/runtime/comm/claims.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>

namespace tessera::detail {

Interpreter::Interpreter(const Stages& stages, const Holdings& holdings, Mailbox& mailbox,
                         at::Tensor inputs, at::Tensor targets, BatchPart rows,
                         const LossFunction& loss)
    : stages_(stages),
      mailbox_(mailbox),
      inputs_(std::move(inputs)),
      targets_(std::move(targets)),
      rows_(rows),
      micro_batches_(std::min(stages.micro_batches, rows.samples)),
      loss_(loss),
      random_key_(peek_random_key()),
      changes_(holdings),
      captured_([this, &holdings](const at::Tensor& leaf) {
        return holdings.is_in_model(leaf) || leaf.unsafeGetTensorImpl() == received_ ||
               leaf.is_same(inputs_) || leaf.is_same(targets_);
      }),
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

/// Plain random ops get a seed of their own too, or their values would depend on what else this
/// stage has run, and all pipelines would draw the same.
at::Tensor Interpreter::in_stream_of(size_t segment, BatchPart rows,
                                     c10::function_ref<at::Tensor()> compute) {
  const auto device = mailbox_.mesh().world().device();
  const SegmentStream stream(random_key_, segment, rows);
  const auto restore = GeneratorStates::keep(device);
  const uint64_t seed = random_state().generator_seed =
      mix(mix(random_key_, segment), rows.first_sample);
  const auto seeded = GeneratorStates::seeded(device, seed);
  const uint64_t keys_before = count_random_keys();
  auto result = compute();
  has_drawn_ = has_drawn_ || count_random_keys() != keys_before || !seeded.are_present();
  return result;
}

at::Tensor Interpreter::compute(const Action& action, const at::Tensor& received) {
  const Autocast autocast(mailbox_.mesh().world().device(), stages_.options.dtype);
  const auto inputs = micro_batch_of(inputs_, action.micro_batch);
  const auto rows = rows_of(action.micro_batch);
  const ScopedValue split(is_batch_split, rows.samples < inputs_.size(0));
  received_ = received.unsafeGetTensorImpl();
  CapturedParameters::Visited visited;
  // A copy, since a segment may write to what it is given.
  auto activation = action.stage == 0 ? inputs.clone() : received.clone();
  const auto advance = [&](size_t segment, c10::function_ref<at::Tensor()> compute) {
    activation = in_stream_of(segment, rows, compute);
    if (mailbox_.meshes().size() > 1) {
      captured_.find(segment, activation, visited);
    }
  };
  for (size_t segment = stages_.starts[action.stage]; segment < stages_.starts[action.stage + 1];
       ++segment) {
    advance(segment, [&] { return stages_.chain[segment].forward(activation, inputs); });
  }
  if (action.stage + 1 == stages_.count()) {
    const auto targets = micro_batch_of(targets_, action.micro_batch);
    advance(stages_.chain.size(), [&] { return loss_(activation, targets); });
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
  changes_.note_pass(action.micro_batch);
  if (flight.module) {
    flight.module->note_writes();
    if (ValueSample::suits(output)) {
      flight.first_output.emplace(output);
    }
  }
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
  const auto differentiate = [&] {
    const auto seed =
        is_last
            ? at::Tensor()
            : mailbox_.receive(stages_.mesh_of(action.stage + 1), label_of(action), flight.output)
                  .tensor;
    if (flight.output.requires_grad() && (is_last || seed.defined())) {
      flight.output.backward(seed);
    }
  };
  if (flight.generators && flight.module) {
    flight.module->repeat_and_differentiate(
        [&] {
          const auto replayed = flight.generators.value().replay();
          flight.output = compute(action, input);
        },
        [&] {
          if (flight.first_output) {
            flight.first_output->check(flight.output, stages_.options.dtype,
                                       "Pipeline, with recompute");
          }
          differentiate();
        });
  } else {
    differentiate();
  }
  if (const Action next{action.kind, action.stage - 1, action.micro_batch}; next.stage >= 0) {
    const auto gradient = input.grad().defined()
                              ? conform(input.grad(), spec_on(input, mailbox_.mesh()), "pipeline")
                              : at::Tensor();
    mailbox_.send(stages_.mesh_of(next.stage), label_of(next), gradient, flight.input.source);
  }
}

Tensors Interpreter::rehearse() {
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

std::array<bool, 2> Interpreter::finish() {
  enum Field : uint8_t {
    kHasDrawn,
    kRandomKey,
    kHasCaptured,
    kInputsGradient,
    kTargetsGradient,
    kChanges
  };
  const ScopedValue<std::string_view> op(Recording::op, "Pipeline");
  const auto& meshes = mailbox_.meshes();
  const auto has_gradient = [](const at::Tensor& part) {
    return part.is_leaf() && part.grad().defined() ? 1 : 0;
  };
  Sizes own{has_drawn_ ? 1 : 0, static_cast<int64_t>(random_key_), captured_.is_empty() ? 0 : 1,
            has_gradient(inputs_), has_gradient(targets_)};
  std::ranges::copy(changes_.report(), std::back_inserter(own));
  const auto all =
      meshes.size() > 1 ? everyone_in(meshes[0].world()).share(own) : std::vector<Sizes>{own};
  const auto on_any = [&](Field field) {
    return std::ranges::any_of(all, [&](const Sizes& report) { return report[field] != 0; });
  };
  if (on_any(kHasDrawn)) {
    next_random_key();
    for (size_t rank = 0; rank < all.size(); ++rank) {
      TESSERA_CHECK(all[rank][kRandomKey] == all[0][kRandomKey],
                    "Pipeline: the model draws random values, but the seed or the state of "
                    "LibTorch's default generator on rank {} differs from that on rank 0. {}",
                    rank, kGeneratorAdvice);
    }
  }
  std::vector<std::span<const int64_t>> changes;
  for (const auto& mesh : meshes) {
    changes.push_back(
        std::span(all[meshes.size() > 1 ? grid_of(mesh).ranks[0] : 0]).subspan(kChanges));
  }
  changes_.check(changes, mailbox_);
  if (on_any(kHasCaptured)) {
    captured_.sum_gradients(mailbox_.mesh());
  }
  return {on_any(kInputsGradient), on_any(kTargetsGradient)};
}

}  // namespace tessera::detail
