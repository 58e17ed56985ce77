#include <torch/csrc/autograd/autograd.h>

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/extension.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/parallel_mesh.h>
#include <tessera/dtensor/tensor/access.h>
#include <tessera/dtensor/torch_hooks/split_batch.h>
#include <tessera/pipeline/action_kinds.h>
#include <tessera/pipeline/interpreter.h>
#include <tessera/pipeline/stage_inputs.h>
#include <tessera/pipeline/task_order.h>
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

namespace {

/// The tensors by which to tell whether a repeated pass has computed the same.
Tensors comparable(const Parcels& outputs, const Tensors& losses) {
  Tensors all = losses;
  std::ranges::transform(outputs, std::back_inserter(all), &Parcel::tensor);
  std::erase_if(all, std::not_fn(ValueSample::suits));
  return all;
}

}  // namespace

Interpreter::Interpreter(const StagedModel& model, const Stages& stages, const Holdings& holdings,
                         Mailbox& mailbox, const StepRequest& request)
    : model_(model),
      stages_(stages),
      mailbox_(mailbox),
      request_(request),
      micro_batches_(stages.micro_batches_of(request.rows)),
      random_key_(peek_random_key()),
      changes_(holdings),
      captured_([this, &holdings](const at::Tensor& leaf) {
        return holdings.is_in_model(leaf) || is_input(leaf) || mailbox_.meshes().size() == 1;
      }),
      result_{
          .loss = at::zeros({}, at::dtype(at::kDouble).device(mailbox.mesh().world().device())),
          .outputs = std::vector<Tensors>(request.loss != nullptr ? 0 : micro_batches_.size())} {}

bool Interpreter::is_input(const at::Tensor& leaf) const {
  const auto is_leaf = [&](const at::Tensor& tensor) { return tensor.is_same(leaf); };
  return std::ranges::any_of(*received_, is_leaf, &Parcel::tensor) ||
         std::ranges::any_of(request_.batch, is_leaf, &Batch::value_type::second);
}

/// The mailbox label of the tensors that `action` receives.
int64_t Interpreter::label_of(const Action& action) const {
  return index_of(action, std::ssize(micro_batches_));
}

std::shared_ptr<MicroBatch> Interpreter::micro_batch_of(BatchPart rows) const {
  // A segment may first read a field under a NoGradGuard of its own.
  return std::make_shared<MicroBatch>(
      request_.batch, request_.rows,
      [rows, mesh = mailbox_.mesh(), records = at::GradMode::is_enabled()](const auto& field) {
        const at::AutoGradMode mode(records);
        return at::Tensor(shard_batch(field.narrow(0, rows.first_sample, rows.samples),
                                      ParallelMesh(mesh).batch()));
      });
}

/// Runs `compute` in the segment's random stream. LibTorch's generators are seeded too, or random
/// ops on plain tensors would depend on what else this stage has run, and all pipelines would draw
/// the same values.
void Interpreter::in_stream_of(size_t segment, BatchPart rows, c10::function_ref<void()> compute) {
  const auto device = mailbox_.mesh().world().device();
  const SegmentStream stream(random_key_, segment, rows);
  const auto restore = GeneratorStates::keep(device);
  const uint64_t seed = random_state().generator_seed =
      mix(mix(random_key_, segment), rows.first_sample);
  const auto seeded = GeneratorStates::seeded(device, seed);
  const uint64_t keys_before = count_random_keys();
  compute();
  has_drawn_ = has_drawn_ || count_random_keys() != keys_before || !seeded.are_present();
}

Interpreter::StagePass Interpreter::compute(const Action& action, const Parcels& received) {
  const Autocast autocast(mailbox_.mesh().world().device(), model_.options.dtype);
  const auto rows = micro_batches_[action.micro_batch];
  const ScopedValue split(is_batch_split, rows.samples < request_.rows);
  const ScopedValue running(received_, &received);
  const auto micro_batch = micro_batch_of(rows);
  Activations activations(micro_batch);
  const StageInputs inputs(received, activations.tensors);
  if (action.stage == 0 && micro_batch->field("inputs").defined()) {
    // A copy, since a segment may write to what it is given.
    activations.tensors.push_back(micro_batch->field("inputs").clone());
  }
  CapturedParameters::Visited visited;
  const auto advance = [&](size_t segment, c10::function_ref<void()> compute) {
    in_stream_of(segment, rows, compute);
    if (mailbox_.meshes().size() > 1 || micro_batches_.size() > 1) {
      for (const auto* results : {&activations.tensors, &micro_batch->losses}) {
        for (const auto& result : *results) {
          captured_.find(segment, result, visited);
        }
      }
    }
  };
  const size_t first = stages_.starts[action.stage];
  for (size_t segment = first; segment < stages_.starts[action.stage + 1]; ++segment) {
    advance(segment, [&] { model_.chain[segment].forward(activations); });
  }
  if (action.stage + 1 == stages_.count() && request_.loss != nullptr) {
    const auto fields = micro_batch->all_fields();
    advance(model_.chain.size(), [&] {
      const auto loss = (*request_.loss)(std::exchange(activations.tensors, {}), fields);
      TESSERA_CHECK(loss.defined() && loss.dim() == 0,
                    "Pipeline: the loss must be one number, but has shape {}.", shape_of(loss));
      micro_batch->losses.push_back(loss);
    });
  }
  forget_shared_boundary();
  inputs.refuse_lost_writes(model_.chain[first].modules[0]);
  return {inputs.pack(activations.tensors), std::exchange(micro_batch->losses, {})};
}

void Interpreter::forward(const Action& action, const Rehearsal* rehearsed) {
  Flight flight;
  if (const auto producer = producer_of(action, stages_.count())) {
    const int64_t label = label_of(action);
    flight.inputs = mailbox_.receive(stages_.mesh_of(producer->stage), label,
                                     rehearsed != nullptr ? rehearsed->at(label) : Parcels());
    for (const auto& input : flight.inputs) {
      if (request_.trains && input.wants_gradient) {
        input.tensor.requires_grad_();
      }
    }
  }
  const bool defers = request_.trains && model_.options.recompute;
  if (defers) {
    flight.generators.emplace(mailbox_.mesh().world().device());
    flight.module.emplace(*model_.module);
  }
  const at::AutoGradMode records(request_.trains && !defers);
  flight.pass = compute(action, flight.inputs);
  const auto& [outputs, losses] = flight.pass;
  changes_.note_pass(action.micro_batch);
  if (flight.module) {
    flight.module->note_writes();
    for (const auto& result : comparable(outputs, losses)) {
      flight.first_results.emplace_back(result);
    }
  }
  for (const auto& loss : losses) {
    result_.loss = result_.loss + local_values(loss).detach();
  }
  if (const auto consumer = consumer_of(action, stages_.count())) {
    mailbox_.send(stages_.mesh_of(consumer->stage), label_of(*consumer), outputs);
  } else if (request_.loss == nullptr) {
    result_.outputs[action.micro_batch] = tensors_in(outputs);
  }
  if (request_.trains) {
    flights_[{action.stage, action.micro_batch}] = std::move(flight);
  }
}

Interpreter::Roots Interpreter::receive_roots(const Action& action, const StagePass& pass) {
  Tensors roots;
  std::ranges::copy_if(pass.losses, std::back_inserter(roots), &at::Tensor::requires_grad);
  Tensors seeds(roots.size());
  if (const auto producer = producer_of(action, stages_.count())) {
    const auto gradients =
        mailbox_.receive(stages_.mesh_of(producer->stage), label_of(action), pass.outputs);
    for (size_t index = 0; index < gradients.size(); ++index) {
      const auto& output = pass.outputs.at(index).tensor;
      if (gradients[index].tensor.defined() && output.requires_grad()) {
        roots.push_back(output);
        seeds.push_back(gradients[index].tensor);
      }
    }
  }
  return {std::move(roots), std::move(seeds)};
}

void Interpreter::check_repeated_pass(const Flight& flight) const {
  constexpr std::string_view kUser = "Pipeline, with recompute";
  const auto results = comparable(flight.pass.outputs, flight.pass.losses);
  TESSERA_CHECK(results.size() == flight.first_results.size(),
                "{}: the second forward pass gives {} tensors and losses, but the first gave {}.",
                kUser, results.size(), flight.first_results.size());
  for (size_t index = 0; index < results.size(); ++index) {
    flight.first_results[index].check(results[index], model_.options.dtype, kUser);
  }
}

void Interpreter::backward(const Action& action) {
  auto flight = std::move(flights_.extract({action.stage, action.micro_batch}).mapped());
  const at::AutoGradMode records(true);
  SavedStates states;
  if (flight.generators && flight.module) {
    states = flight.module->repeat_for_backward([&] {
      const auto replayed = flight.generators.value().replay();
      flight.pass = compute(action, flight.inputs);
    });
  }
  states.while_restored([&] {
    if (flight.module) {
      check_repeated_pass(flight);
    }
    const auto [roots, seeds] = receive_roots(action, flight.pass);
    if (action.kind == Action::Kind::BackwardInput) {
      weight_halves_.emplace(
          std::pair(action.stage, action.micro_batch),
          WeightHalf{SplitBackward(roots, seeds, tensors_in(flight.inputs)), states});
    } else if (!roots.empty()) {
      torch::autograd::backward(roots, seeds, /*retain_graph=*/captured_.has_earlier_graph());
    }
  });
  if (const auto consumer = consumer_of(action, stages_.count())) {
    Parcels gradients;
    for (const auto& input : flight.inputs) {
      auto& gradient = gradients.emplace_back(Parcel{.far_layout = input.far_layout});
      if (const auto& leaf = input.tensor; leaf.defined() && leaf.grad().defined()) {
        gradient.tensor = conform(leaf.grad(), spec_on(leaf, mailbox_.mesh()), "pipeline");
      }
    }
    mailbox_.send(stages_.mesh_of(consumer->stage), label_of(*consumer), std::move(gradients));
  }
}

void Interpreter::finish_backward(const Action& action) {
  auto half = std::move(weight_halves_.extract({action.stage, action.micro_batch}).mapped());
  half.states.while_restored([&] { half.backward.finish(captured_.has_earlier_graph()); });
}

Rehearsal Interpreter::rehearse() {
  const at::NoGradGuard no_grad;
  Rehearsal expected;
  for (int64_t micro_batch = 0; micro_batch < std::ssize(micro_batches_); ++micro_batch) {
    Parcels parcels;
    for (Action action{Action::Kind::Forward, 0, micro_batch};
         action.stage + 1 < stages_.count();) {
      parcels = compute(action, parcels).outputs;
      ++action.stage;
      // Only the specs and dtypes are needed.
      for (auto& parcel : expected[label_of(action)] = parcels) {
        if (auto& tensor = parcel.tensor; tensor.defined()) {
          tensor = wrap(c10::make_intrusive<TensorState>(at::empty({0}, tensor.options()),
                                                         spec_on(tensor, mailbox_.mesh())));
        }
      }
    }
  }
  return expected;
}

void Interpreter::run(const Rehearsal* rehearsed) {
  const auto schedule =
      stages_.schedule_for(model_.options.schedule, std::ssize(micro_batches_), request_.trains);
  const auto own = static_cast<int64_t>(mailbox_.own() - stages_.first_mesh);
  const auto tasks = tasks_of(schedule, own, request_.trains);
  has_begun_ = true;
  size_t actions_left = schedule.actions[own].size();
  for (const auto& task : tasks) {
    if (const auto* exchange = std::get_if<Exchange>(&task)) {
      mailbox_.exchange(stages_.first_mesh + exchange->peer, {exchange->sends, exchange->receives});
      continue;
    }
    --actions_left;
    const auto& action = std::get<Action>(task);
    if (action.kind == Action::Kind::Forward) {
      forward(action, rehearsed);
      continue;
    }
    std::optional<NoGradientSync> no_sync;
    if (actions_left > 0 && !model_.reduces_each_pass) {
      no_sync.emplace();
    }
    if (action.kind == Action::Kind::BackwardWeight) {
      finish_backward(action);
    } else {
      backward(action);
    }
  }
  // The last action ran no backward pass if its stage is frozen.
  if (request_.trains) {
    finish_gradient_sync(mailbox_.mesh());
  }
}

StepResult Interpreter::finish() {
  // Each rank shares these numbers, then for each field whether it has a gradient, and then the
  // report of StateChanges.
  enum Place : uint8_t { kHasDrawn, kRandomKey, kHasCaptured, kFields };
  const size_t first_change = kFields + request_.batch.size();
  const ScopedValue<std::string_view> op(Recording::op, "Pipeline");
  const auto& meshes = mailbox_.meshes();
  Sizes own{has_drawn_ ? 1 : 0, static_cast<int64_t>(random_key_), captured_.is_empty() ? 0 : 1};
  for (const auto& [name, field] : request_.batch) {
    own.push_back(request_.trains && field.defined() && field.grad().defined() ? 1 : 0);
  }
  std::ranges::copy(changes_.report(), std::back_inserter(own));
  const auto all =
      meshes.size() > 1 ? everyone_in(meshes[0].world()).share(own) : std::vector<Sizes>{own};
  const auto on_any = [&](size_t place) {
    return std::ranges::any_of(all, [&](const Sizes& report) { return report[place] != 0; });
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
        std::span(all[meshes.size() > 1 ? grid_of(mesh).ranks[0] : 0]).subspan(first_change));
  }
  changes_.check(changes, mailbox_);
  if (on_any(kHasCaptured)) {
    captured_.sum_gradients(mailbox_.mesh());
  }
  for (size_t place = kFields; const auto& [name, field] : request_.batch) {
    if (on_any(place++)) {
      result_.fields_with_gradient.push_back(name);
    }
  }
  return std::move(result_);
}

}  // namespace tessera::detail
