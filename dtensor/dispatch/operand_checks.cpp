#include <set>

#include <c10/util/Synchronized.h>
#include <torch/csrc/autograd/engine.h>

#include <tessera/dtensor/dispatch/operand_checks.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/random.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>

namespace tessera::detail {
namespace {

/// The first plain input that meets a parameter is compared at once, so that the commonest mistake
/// is reported where it is made.
void check_first_plain_inputs(const Decision& decision, const Stack& stack) {
  bool is_first_use = false;
  for_each_operand(stack, [&](const at::Tensor& tensor) {
    if (auto* state = state_of(tensor); state != nullptr && state->owner().awaits_input_check) {
      is_first_use |= std::exchange(*state->owner().awaits_input_check, false);
    }
  });
  if (!is_first_use) {
    return;
  }
  const auto& grid = grid_of(decision.mesh);
  for_each_operand(stack, [&](const at::Tensor& tensor) {
    if (state_of(tensor) == nullptr) {
      check_plain_input(tensor, grid, Recording::op);
    }
  });
}

void check_parameter(const Decision& decision, const at::Tensor& tensor, TensorState& state) {
  auto& record = *state.parameter;
  TESSERA_CHECK(!record.source_has_changed || !record.source_has_changed(),
                "{} was given new values by set_data, and their tensor has been written since. A "
                "sharded parameter keeps a copy, which that write did not reach. Call set_data or "
                "vector_to_parameters again, or pass it a clone.",
                record.name);
  if (!decision.compares_ranks) {
    return;
  }
  add_claim(grid_of(decision.mesh),
            {Claim::Kind::Frozen, tensor.requires_grad() ? 1U : 0U, record.name});
  // After a write that no op made, as through `to_local`, the replicas must be compared. An op's
  // write may also raise `by_others`, but only on the ranks that have called `to_local`.
  const auto& writes = state.owner().writes;
  const bool op_wrote = std::exchange(record.seen_op_writes, writes.by_ops()) != writes.by_ops();
  const uint64_t by_others = writes.total() - writes.by_ops();
  if (std::exchange(record.seen_writes, by_others) != by_others) {
    claim_replicas(state, record.name, /*is_made_by_all=*/!op_wrote);
  }
}

/// Mixes the numbers among `values` into `hash`, which is returned unchanged if there are none.
uint64_t mix_numbers(uint64_t hash, c10::ArrayRef<c10::IValue> values) {
  for (const auto& value : values) {
    if (value.isInt()) {
      hash = mix(hash, value.toInt());
    } else if (value.isDouble()) {
      hash = mix(hash, std::bit_cast<uint64_t>(value.toDouble()));
    } else if (value.isComplexDouble()) {
      hash = mix_numbers(hash, {value.toComplexDouble().real(), value.toComplexDouble().imag()});
    } else if (value.isList()) {
      hash = mix_numbers(hash, value.toListRef());
    }
  }
  return hash;
}

/// For an op on 0-dim tensors alone, such as one rank may run for its log: a hash of the plain
/// numbers behind its result. Nothing for any other op.
std::optional<uint64_t> numbers_of_scalar_op(const Decision& decision, const Stack& stack) {
  bool is_scalar = !decision.writes_weight && !decision.uses_generator;
  uint64_t hash = 0;
  for_each_operand(stack, [&](const at::Tensor& tensor) {
    const auto* state = state_of(tensor);
    is_scalar = is_scalar && tensor.dim() == 0 && (state != nullptr || tensor.is_cpu());
    if (const uint64_t own = !is_scalar         ? 0
                             : state != nullptr ? state->unclaimed_numbers
                                                : fingerprint(tensor)) {
      hash = mix(hash, own);
    }
  });
  return is_scalar && torch::autograd::get_current_graph_task_id() == -1
             ? std::optional(mix_numbers(hash, stack))
             : std::nullopt;
}

void extend_histories(const OpEntry& entry, const Decision& decision, const Stack& stack) {
  uint64_t change = mix_numbers(mix_bytes(0, entry.name), stack);
  for_each_operand(stack, [&](const at::Tensor& tensor) {
    change = tensor.unsafeGetTensorImpl()->is_wrapped_number() ? mix(change, fingerprint(tensor))
                                                               : change;
  });
  size_t index = 0;
  for_each_operand(stack, [&](const at::Tensor& tensor) {
    if (auto* state = state_of(tensor); decision.inputs[index++].is_mutated && state != nullptr) {
      if (const auto& record = state->root().parameter) {
        record->history = mix(record->history, change);
      }
    }
  });
}

void claim_arguments(const Decision& decision, const Stack& stack) {
  bool has_shards = false;
  for_each_operand(stack, [&](const at::Tensor& tensor) {
    if (const auto* state = state_of(tensor)) {
      has_shards = has_shards || (decision.uses_generator && !state->spec->layout.is_replicated());
      if (state->unclaimed_numbers != 0) {
        claim_value(decision.mesh, Claim::Kind::Numbers, state->unclaimed_numbers);
      }
    }
  });
  if (decision.uses_generator) {
    claim_value(decision.mesh, Claim::Kind::Generator, peek_random_key(),
                /*is_made_by_all=*/has_shards);
  }
  size_t index = 0;
  for_each_operand(stack, [&](const at::Tensor& tensor) {
    if (decision.inputs[index++].is_read && state_of(tensor) == nullptr) {
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        claim_value(decision.mesh, Claim::Kind::Numbers, fingerprint(tensor));
      } else {
        claim_plain(decision.mesh, tensor);
      }
    }
  });
  if (const uint64_t numbers = mix_numbers(0, stack); numbers != 0 || decision.writes_weight) {
    claim_value(decision.mesh, Claim::Kind::Numbers, numbers,
                /*is_made_by_all=*/decision.writes_weight);
  }
}

/// The ids of the grids that `mark_as_stage` marked. Never destroyed, so it outlives all pipelines.
auto& stage_grids() {
  static auto* const grids = new c10::Synchronized<std::multiset<uint64_t>>;
  return *grids;
}

/// LibTorch's `clip_grad_norm_` cannot be intercepted, and on a stage it would take the norm of
/// that stage alone. It shows itself by scaling several gradients by one distributed number.
void refuse_clipping_by_stage(const Decision& decision, const Stack& stack) {
  using WeakState = c10::weak_intrusive_ptr<TensorState>;
  thread_local WeakState last_target{StatePtr()};
  thread_local WeakState last_factor{StatePtr()};
  if (!stage_grids().withLock(
          [&](auto& grids) { return grids.contains(grid_of(decision.mesh).id); })) {
    return;
  }
  auto* target = state_of(stack[0].toTensor());
  auto* factor = state_of(stack[1].toTensor());
  TESSERA_CHECK(
      last_factor._unsafe_get_target() != factor || last_target._unsafe_get_target() == target,
      "gradients of a pipeline stage are scaled by a number that this stage computed alone, as "
      "LibTorch's clip_grad_norm_ does. Use tessera::clip_grad_norm, which takes the norm over all "
      "stages. If the number is meant to be the stage's own, pass its item().");
  last_target = WeakState(target->retained());
  last_factor = WeakState(factor->retained());
}

}  // namespace

uint64_t check_operands(const OpEntry& entry, const Decision& decision, const Stack& stack) {
  if (decision.mixes_weight_and_plain) {
    check_first_plain_inputs(decision, stack);
  }
  for_each_operand(stack, [&](const at::Tensor& tensor) {
    if (auto* state = state_of(tensor); state != nullptr && state->parameter) {
      check_parameter(decision, tensor, *state);
    }
  });
  if (decision.writes_weight && entry.name == "mul_.Tensor" && stack[1].toTensor().dim() == 0 &&
      state_of(stack[1].toTensor()) != nullptr) {
    refuse_clipping_by_stage(decision, stack);
  }
  if (decision.mode < Decision::Mode::Composite) {
    return 0;
  }
  if (decision.writes_weight) {
    extend_histories(entry, decision, stack);
  }
  if (decision.compares_ranks) {
    if (const auto numbers = numbers_of_scalar_op(decision, stack)) {
      return *numbers;
    }
    claim_arguments(decision, stack);
  }
  return 0;
}

std::shared_ptr<void> mark_as_stage(const Grid& grid) {
  stage_grids().withLock([&](auto& grids) { grids.insert(grid.id); });
  return {nullptr, [id = grid.id](void* /*nothing*/) {
            stage_grids().withLock([&](auto& grids) { grids.erase(grids.find(id)); });
          }};
}

}  // namespace tessera::detail
