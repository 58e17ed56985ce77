#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>

#include <tessera/dtensor/dispatch/operand_checks.h>
#include <tessera/dtensor/dispatch/results.h>
#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/dtensor/tensor/access.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/random.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/generators.h>
#include <tessera/runtime/support/rounded_lookups.h>

namespace tessera::detail {
namespace {

using Mode = Decision::Mode;

at::Tensor replacement(Mode mode, const at::Tensor& tensor, const SpecPtr& spec) {
  auto& state = *state_of(tensor);
  if (mode == Mode::GatherStorage) {
    return gather_storage(state, tensor.scalar_type());
  }
  if (mode == Mode::ChangeGrid) {
    return state.spec->layout.is_replicated() ? wrap(current_shard(state), spec)
                                              : moved_to(tensor, spec);
  }
  const c10::InferenceMode like_base(tensor.is_inference());
  const at::AutoDispatchBelowADInplaceOrView guard;
  current_shard(state);
  auto copy = moved_to(tensor, spec);
  keep_equal(*state_of(copy), state.retained());
  return copy;
}

at::Tensor reduced(const at::Tensor& tensor) {
  const auto* state = state_of(tensor);
  if (state == nullptr || state->spec->layout.axes_where(&AxisState::is_partial) == 0) {
    return tensor;
  }
  const auto& spec = *state->spec;
  refuse_if_strict([&] { return fmt::format("to reduce {}", spec.to_string()); });
  return moved_to(tensor, make_spec(spec.mesh, spec.layout.reduced()));
}

void run_composite(const OpEntry& entry, const Decision& decision, Stack& stack) {
  const auto target = entry.op.schema().is_mutable() && entry.op.schema().name().ends_with('_')
                          ? stack[0].toTensor()
                          : at::Tensor();
  BoundCall call(entry.op, stack, decision.layouts);
  auto results = decision.composite(call, reduced);
  for (auto& result : results) {
    result = result.defined() && !decision.order ? result.contiguous() : result;
  }
  if (!results.empty()) {
    call.finish(target.defined() ? Tensors{target.copy_(results[0])} : results);
  }
}

/// A kernel that draws from LibTorch's generator gets a seed that is the same on every mesh.
void call_with_shared_seed(const OpEntry& entry, const Decision& decision, Stack& stack,
                           at::Device device) {
  refuse_generator(BoundCall(entry.op, stack));
  // Micro-batches get the same key, so each adds its first sample's index. A draw from a weight
  // does not, since it must be the same for the whole batch.
  const int64_t offset = decision.marks.is_weight ? 0 : random_state().part.first_sample;
  const uint64_t seed = next_random_key() + offset;
  const auto restore = GeneratorStates::keep(device);
  GeneratorStates::seeded(device, seed);
  entry.op.callBoxed(&stack);
}

void call_on_shards(const OpEntry& entry, const Decision& decision, Stack& stack) {
  BoundCall call(entry.op, stack, decision.layouts, decision.regions);
  if (decision.local_sizes) {
    stack[decision.local_sizes->first] = decision.local_sizes->second;
  }
  if (decision.kernel) {
    call.local_kernel = decision.local_kernel ? &decision.local_kernel : nullptr;
    decision.kernel(call);
  } else if (decision.uses_generator) {
    call_with_shared_seed(entry, decision, stack, operands_of(call)[0].tensor.device());
  } else if (decision.local_kernel) {
    decision.local_kernel(call);
  } else {
    entry.op.callBoxed(&stack);
  }
}

struct Mutation {
  at::Tensor tensor;
  at::Tensor shard;
  const Decision::Input* input;
  /// The shard as it was given to the op, which may resize it.
  at::DimVector sizes{shard.sizes()};
  at::DimVector strides{shard.strides()};
};

/// A shard must keep the shape that its tensor's layout gives it.
void refuse_resizing(const OpEntry& entry, const Mutation& mutation) {
  const auto& shard = mutation.shard;
  if (shard.sizes() != at::IntArrayRef(mutation.sizes) && !shard.is_same(mutation.tensor)) {
    shard.unsafeGetTensorImpl()->set_sizes_and_strides(mutation.sizes, mutation.strides);
    fail("{}: a distributed tensor cannot be resized. Give it the result's shape in place of {}.",
         entry.name, mutation.tensor.sizes().vec());
  }
}

void finish_mutation(const Mutation& mutation) {
  auto* state = state_of(mutation.tensor);
  if (mutation.input->move_back) {
    const auto& home = state != nullptr ? state->local : mutation.tensor;
    // Where a rank holds all of the tensor, both moves may be views.
    if (const auto moved = move_shard(mutation.shard, mutation.input->move_back);
        !moved.is_alias_of(home)) {
      home.copy_(moved);
    }
  }
  if (state != nullptr) {
    note_write(*state);
  }
}

/// Some kernels rely on strides, so a shard that has moved keeps its tensor's order in memory.
at::Tensor in_order_of(const at::Tensor& tensor, const at::Tensor& shard) {
  if (tensor.dim() == 0 || !tensor.is_non_overlapping_and_dense()) {
    return shard;
  }
  const auto strides = at::infer_dense_strides(shard.sizes(), tensor.strides());
  return shard.strides() == strides ? shard
                                    : shard.new_empty_strided(shard.sizes(), strides).copy_(shard);
}

void run_local(const OpEntry& entry, Decision& decision, Stack& stack) {
  c10::SmallVector<Mutation, 1> mutations;
  const auto& returns = entry.op.schema().returns();
  transform_operands(stack, [&](size_t index, const at::Tensor& tensor) {
    const auto& input = decision.inputs[index];
    auto* state = state_of(tensor);
    auto shard = state != nullptr ? current_shard(*state) : tensor;
    if (input.move) {
      shard = in_order_of(tensor, move_shard(shard, input.move));
    }
    if (input.is_mutated) {
      mutations.push_back({tensor, shard, &input});
    } else if (std::ranges::any_of(mutations, [&](const Mutation& mutation) {
                 return at::get_overlap_status(mutation.shard, shard) ==
                        at::MemOverlapStatus::Partial;
               })) {
      // LibTorch refuses an input that partly overlaps the output, but only if both are dense. A
      // shard may be dense on just some ranks, so copy it, or those ranks alone would throw.
      shard = shard.clone();
    }
    return input.stand_in ? shard.new_zeros(*input.stand_in) : shard;
  });
  call_on_shards(entry, decision, stack);
  for (const auto& mutation : mutations) {
    refuse_resizing(entry, mutation);
    finish_mutation(mutation);
  }
  if (mutations.empty() || (!returns.empty() && returns[0].alias_info() == nullptr)) {
    wrap_results(decision, stack);
    return;
  }
  // The results are the last of the arguments that were written.
  for (size_t index = 0; index < returns.size(); ++index) {
    stack[index] = mutations[mutations.size() - returns.size() + index].tensor;
  }
}

/// Runs an op whose only operand is a weight, such as a cast. The result meets the inputs in the
/// weight's place, so it inherits the pending check of plain inputs, and any boundary.
void run_on_weight(const OpEntry& entry, Decision& decision, Stack& stack) {
  std::shared_ptr<bool> awaits_check;
  std::shared_ptr<const WeightBoundary> boundary;
  for_each_operand(stack, [&](const at::Tensor& weight) {
    awaits_check = state_of(weight)->owner().awaits_input_check;
    boundary = state_of(weight)->boundary();
  });
  run_local(entry, decision, stack);
  for_each_operand(stack, [&](const at::Tensor& result) {
    if (auto* state = state_of(result)) {
      state->awaits_input_check = awaits_check;
      state->inherited_boundary = boundary;
    }
  });
}

/// Runs a view op on the shard, and returns the base of the views. The op is valid for the global
/// tensor, so it can fail only for the shard's own strides or offset. Then this rank alone views a
/// copy, which needs no collective.
at::Tensor view_shard(const OpEntry& entry, const Decision& decision, Stack& stack,
                      const at::Tensor& base) {
  const Stack arguments = stack;
  const auto view_of = [&](const at::Tensor& tensor) {
    stack[0] = state_of(tensor)->local;
    call_on_shards(entry, decision, stack);
    return tensor;
  };
  try {
    return view_of(base);
  } catch (const c10::Error&) {
    const auto& spec = *state_of(base)->spec;
    stack = arguments;
    return view_of(
        replacement(Mode::CopyBase, base, make_spec(spec.mesh, spec.layout, spec.marks)));
  }
}

void run_view(const OpEntry& entry, Decision& decision, Stack& stack) {
  auto base = std::move(stack[0]).toTensor();
  const auto& shard = current_shard(*state_of(base));
  if (const auto& window = decision.window;
      window && window->keys == shard.key_set() && shard.strides() == window->base_strides) {
    auto view = at::detail::make_tensor<c10::TensorImpl>(
        c10::TensorImpl::VIEW, c10::Storage(shard.storage()), shard.key_set(), shard.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(decision.outputs[0].spec->local_sizes,
                                                      window->strides,
                                                      shard.storage_offset() + window->offset);
    stack.resize(1);
    stack[0] = std::move(view);
  } else {
    base = view_shard(entry, decision, stack, base);
    if (const auto view = stack[0].isTensor() ? stack[0].toTensor() : at::Tensor();
        view.defined() && view.is_alias_of(shard) && view.key_set() == shard.key_set() &&
        view.dtype() == shard.dtype()) {
      decision.window = {shard.key_set(), shard.strides().vec(), view.strides().vec(),
                         view.storage_offset() - shard.storage_offset()};
    }
  }
  wrap_views(decision, stack, base);
}

void run_as_decided(const OpEntry& entry, Decision& decision, Stack& stack) {
  StatePtr source;
  Stack arguments;
  if (decision.marks.storage != 0 && (entry.is_view || entry.name == "_to_copy") &&
      state_of(stack[0].toTensor())->gatherer) {
    source = state_of(stack[0].toTensor())->retained();
    arguments = stack;
    arguments[0] = c10::IValue();
  }
  if (decision.mode == Mode::View) {
    run_view(entry, decision, stack);
  } else if (decision.marks.is_weight) {
    run_on_weight(entry, decision, stack);
  } else {
    run_local(entry, decision, stack);
  }
  if (source) {
    inherit_gatherer(entry, arguments, *source, stack);
  }
}

/// The rows go back to the table's dtype, in which backward then sums their gradients.
void look_up_in_rounded_table(const OpEntry& entry, Stack& stack, at::ScalarType dtype) {
  const auto table = stack[0].toTensor();
  stack[0] = gather_storage(*state_of(table), dtype);
  run_by_rule(entry, stack);
  stack[0] = stack[0].toTensor().to(table.scalar_type());
}

}  // namespace

void run_by_rule(const OpEntry& entry, Stack& stack) {
  const auto decision = cached_decision(entry, stack);
  const uint64_t unclaimed_numbers = check_operands(entry, *decision, stack);
  if (decision->is_fallback) {
    refuse_if_strict([&] {
      return fmt::format("the fallback, since it has no sharding rule{}{}",
                         decision->unplanned.empty() ? "" : ", and ", decision->unplanned);
    });
    Recording::add_fallback();
  } else if (!decision->unplanned.empty()) {
    refuse_if_strict([&] { return decision->unplanned; });
  }
  if (decision->mode == Mode::Composite) {
    run_composite(entry, *decision, stack);
  } else if (decision->mode == Mode::View || decision->mode == Mode::Local) {
    run_as_decided(entry, *decision, stack);
  } else if (decision->mode == Mode::GatherStorage && rounded_lookup_dtype &&
             entry.name == "embedding" && decision->inputs[0].replacement) {
    look_up_in_rounded_table(entry, stack, *rounded_lookup_dtype);
  } else {
    transform_operands(stack, [&](size_t index, const at::Tensor& tensor) {
      const auto& spec = decision->inputs[index].replacement;
      return spec ? replacement(decision->mode, tensor, spec) : tensor;
    });
    run_by_rule(entry, stack);
  }
  if (unclaimed_numbers != 0) {
    for_each_operand(stack, [&](const at::Tensor& result) {
      if (auto* state = state_of(result)) {
        state->unclaimed_numbers = unclaimed_numbers;
      }
    });
  }
}

}  // namespace tessera::detail
