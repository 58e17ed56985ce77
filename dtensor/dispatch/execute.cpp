#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>

#include <tessera/dtensor/comm/recording.h>
#include <tessera/dtensor/dispatch/results.h>
#include <tessera/dtensor/rules/rule_table.h>
#include <tessera/dtensor/support/bounded_cache.h>
#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/support/generators.h>
#include <tessera/dtensor/support/hash.h>
#include <tessera/dtensor/support/random.h>
#include <tessera/dtensor/tensor/access.h>
#include <tessera/dtensor/tensor/agreement.h>

namespace tessera::detail {
namespace {

using Mode = Plan::Mode;

constexpr size_t kMostCachedPlans = 16384;

/// Hashes all that a plan depends on.
uint64_t mix_argument(uint64_t key, const c10::IValue& value, bool reads_numbers) {
  if (value.isTensor()) {
    const auto& tensor = value.toTensor();
    if (!tensor.defined()) {
      return mix(key, 1);
    }
    key = mix(key, static_cast<uint64_t>(tensor.scalar_type()) << 8 |
                       static_cast<uint64_t>(tensor.device().type()));
    if (const auto* state = state_of(tensor)) {
      return mix(key, state->spec->hash);
    }
    TESSERA_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested(),
                  "{}: sparse and nested tensors cannot be combined with distributed ones.",
                  Recording::op);
    return mix_all(mix_all(key, tensor.sizes()), tensor.strides());
  }
  if (value.isInt() || value.isBool()) {
    return mix(key, value.isInt() ? value.toInt() : static_cast<int64_t>(value.toBool()));
  }
  if (value.isList()) {
    for (const auto& item : value.toListRef()) {
      key = mix_argument(key, item, reads_numbers);
    }
    return mix(key, value.toListRef().size());
  }
  if (value.isDouble() && reads_numbers) {
    return mix(key, std::bit_cast<uint64_t>(value.toDouble()));
  }
  if (value.isComplexDouble() && reads_numbers) {
    const auto number = value.toComplexDouble();
    return mix_argument(mix_argument(key, number.real(), true), number.imag(), true);
  }
  if (value.isString()) {
    return mix_bytes(key, value.toStringView());
  }
  if (value.isDevice()) {
    return mix(key, std::hash<c10::Device>()(value.toDevice()));
  }
  // Unlike any integer.
  return mix(~key, value.isNone() ? 0 : 1);
}

size_t weigh(const std::shared_ptr<Plan>& plan) {
  size_t runs = 0;
  for (const auto& layout : plan->layouts) {
    runs += layout.count_runs();
  }
  return 1 + (plan->inputs.size() + plan->outputs.size()) / 8 + runs / kRunsPerEntry;
}

std::shared_ptr<Plan> cached_plan(const OpEntry& entry, Stack& stack) {
  thread_local BoundedCache<std::shared_ptr<Plan>, kMostCachedPlans> cache;
  uint64_t key = entry.id;
  for (const auto& value : stack) {
    key = mix_argument(key, value, entry.reads_numbers);
  }
  return cache.get(key, [&] { return make_plan(entry, stack); }, weigh);
}

/// A plain tensor counts as replicated, so the first that meets each parameter is compared.
void check_plain_inputs(const Plan& plan, const Stack& stack) {
  bool is_first_use = false;
  for_each_operand(stack, [&](const at::Tensor& tensor) {
    if (auto* state = state_of(tensor)) {
      is_first_use |= std::exchange(state->owner().awaits_input_check, false);
    }
  });
  if (!is_first_use) {
    return;
  }
  const auto& grid = grid_of(plan.mesh);
  for_each_operand(stack, [&](const at::Tensor& tensor) {
    if (state_of(tensor) == nullptr) {
      check_plain_input(tensor, grid, Recording::op);
    }
  });
}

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
  state_of(copy)->original = state.retained();
  state_of(copy)->original_writes = state.owner().writes;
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

void run_composite(const OpEntry& entry, const Plan& plan, Stack& stack) {
  const auto target = entry.op.schema().is_mutable() && entry.op.schema().name().ends_with('_')
                          ? stack[0].toTensor()
                          : at::Tensor();
  BoundCall call(entry.op, stack, plan.layouts);
  auto results = plan.composite(call, reduced);
  for (auto& result : results) {
    result = result.defined() && !plan.order ? result.contiguous() : result;
  }
  if (!results.empty()) {
    call.finish(target.defined() ? Tensors{target.copy_(results[0])} : results);
  }
}

/// LibTorch's generators may differ by rank, so a kernel that uses them borrows them for a moment.
void call_with_shared_seed(const OpEntry& entry, Stack& stack, at::Device device) {
  refuse_generator(BoundCall(entry.op, stack));
  const auto restore = GeneratorStates::keep(device);
  auto generator = at::globalContext().defaultGenerator(device);
  generator.set_current_seed(next_random_key());
  entry.op.callBoxed(&stack);
}

void call_on_shards(const OpEntry& entry, const Plan& plan, Stack& stack) {
  BoundCall call(entry.op, stack, plan.layouts, plan.regions);
  if (plan.local_sizes) {
    stack[plan.local_sizes->first] = plan.local_sizes->second;
  }
  if (plan.kernel) {
    plan.kernel(call);
  } else if (plan.uses_generator) {
    call_with_shared_seed(entry, stack, operands_of(call)[0].tensor.device());
  } else {
    entry.op.callBoxed(&stack);
  }
}

struct Mutation {
  at::Tensor tensor;
  at::Tensor shard;
  const Plan::Input* input;
};

void finish_mutation(const Mutation& mutation) {
  auto* state = state_of(mutation.tensor);
  if (mutation.input->move_back) {
    const auto& home = state != nullptr ? state->local : mutation.tensor;
    home.copy_(move_shard(mutation.shard, mutation.input->move_back));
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

void run_local(const OpEntry& entry, Plan& plan, Stack& stack) {
  c10::SmallVector<Mutation, 1> mutations;
  const auto& returns = entry.op.schema().returns();
  transform_operands(stack, [&](size_t index, const at::Tensor& tensor) {
    const auto& input = plan.inputs[index];
    auto* state = state_of(tensor);
    auto shard = state != nullptr ? current_shard(*state) : tensor;
    if (input.move) {
      shard = in_order_of(tensor, move_shard(shard, input.move));
    }
    if (input.is_mutated) {
      // The op may resize what it is given, which must not change a shard under its spec.
      shard = plan.is_fallback && state != nullptr ? shard.alias() : shard;
      mutations.push_back({tensor, shard, &input});
    }
    return input.stand_in ? shard.new_zeros(*input.stand_in) : shard;
  });
  call_on_shards(entry, plan, stack);
  for (const auto& mutation : mutations) {
    TESSERA_CHECK(!plan.is_fallback || mutation.shard.sizes() == mutation.tensor.sizes(),
                  "{}: a distributed tensor cannot be resized from {} to {}.", entry.name,
                  mutation.tensor.sizes().vec(), mutation.shard.sizes().vec());
    finish_mutation(mutation);
  }
  if (mutations.empty() || (!returns.empty() && returns[0].alias_info() == nullptr)) {
    wrap_results(plan, stack);
    return;
  }
  // The results are the last of the arguments that were written.
  for (size_t index = 0; index < returns.size(); ++index) {
    stack[index] = mutations[mutations.size() - returns.size() + index].tensor;
  }
}

void run_view(const OpEntry& entry, Plan& plan, Stack& stack) {
  const auto base = std::move(stack[0]).toTensor();
  const auto& shard = current_shard(*state_of(base));
  if (const auto& window = plan.window;
      window && window->keys == shard.key_set() && shard.strides() == window->base_strides) {
    auto view = at::detail::make_tensor<c10::TensorImpl>(
        c10::TensorImpl::VIEW, c10::Storage(shard.storage()), shard.key_set(), shard.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(plan.outputs[0].spec->local_sizes,
                                                      window->strides,
                                                      shard.storage_offset() + window->offset);
    stack.resize(1);
    stack[0] = std::move(view);
  } else {
    stack[0] = shard;
    call_on_shards(entry, plan, stack);
    if (const auto view = stack[0].isTensor() ? stack[0].toTensor() : at::Tensor();
        view.defined() && view.is_alias_of(shard) && view.key_set() == shard.key_set() &&
        view.dtype() == shard.dtype()) {
      plan.window = {shard.key_set(), shard.strides().vec(), view.strides().vec(),
                     view.storage_offset() - shard.storage_offset()};
    }
  }
  wrap_views(plan, stack, base);
}

void run_planned(const OpEntry& entry, Plan& plan, Stack& stack) {
  StatePtr source;
  Stack arguments;
  if (plan.marks.storage != 0 && (entry.is_view || entry.name == "_to_copy") &&
      state_of(stack[0].toTensor())->gatherer) {
    source = state_of(stack[0].toTensor())->retained();
    arguments = stack;
    arguments[0] = c10::IValue();
  }
  if (plan.mode == Mode::View) {
    run_view(entry, plan, stack);
  } else {
    run_local(entry, plan, stack);
  }
  if (source) {
    inherit_gatherer(entry, arguments, *source, stack);
  }
}

}  // namespace

void run_by_rule(const OpEntry& entry, Stack& stack) {
  const auto plan = cached_plan(entry, stack);
  if (plan->mixes_weight_and_plain) {
    check_plain_inputs(*plan, stack);
  }
  if (plan->is_fallback) {
    refuse_if_strict([&] {
      return fmt::format("the fallback, since it has no sharding rule{}{}",
                         plan->unplanned.empty() ? "" : ", and ", plan->unplanned);
    });
    Recording::add_fallback();
  } else if (!plan->unplanned.empty()) {
    refuse_if_strict([&] { return plan->unplanned; });
  }
  if (plan->mode == Mode::Composite) {
    run_composite(entry, *plan, stack);
  } else if (plan->mode == Mode::View || plan->mode == Mode::Local) {
    run_planned(entry, *plan, stack);
  } else {
    transform_operands(stack, [&](size_t index, const at::Tensor& tensor) {
      const auto& spec = plan->inputs[index].replacement;
      return spec ? replacement(plan->mode, tensor, spec) : tensor;
    });
    run_by_rule(entry, stack);
  }
}

}  // namespace tessera::detail
