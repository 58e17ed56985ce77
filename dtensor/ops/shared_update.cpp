#include <ATen/ATen.h>

#include <tessera/dtensor/extension.h>
#include <tessera/dtensor/tensor/access.h>
#include <tessera/dtensor/tensor/transfer.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {
namespace {

/// Null unless replicas share the parameter's update.
TensorState* state_if_shared(const at::Tensor& parameter) {
  auto* state = state_of(parameter);
  return state != nullptr && gradient_spec(*state) != state->spec ? state : nullptr;
}

}  // namespace

at::Tensor update_model_of(const at::Tensor& parameter) {
  const auto* state = state_if_shared(parameter);
  if (state == nullptr) {
    return parameter;
  }
  // A deferred tensor takes a layout without taking memory.
  return moved_to(deferred_zeros_like(parameter), gradient_spec(*state));
}

at::Tensor values_to_update(const at::Tensor& parameter) {
  auto values = local_values(parameter);
  const auto* state = state_if_shared(parameter);
  if (state == nullptr) {
    return values;
  }
  const auto& whole = *state->spec;
  auto rows =
      move_shard(values, find_move(whole.mesh, whole.layout, gradient_spec(*state)->layout));
  TESSERA_CHECK(rows.numel() == 0 || rows.is_alias_of(values),
                "replicas cannot share the update of {}, whose rows are not adjacent in memory.",
                state->parameter->name);
  return rows;
}

void exchange_updates(const Tensors& parameters) {
  std::vector<Transfer::Item> items;
  for (const auto& parameter : parameters) {
    if (const auto* state = state_if_shared(parameter)) {
      const auto& whole = *state->spec;
      items.push_back({.shard = values_to_update(parameter),
                       .move = find_move(whole.mesh, gradient_spec(*state)->layout, whole.layout),
                       .identity = mix_bytes(0, state->parameter->name),
                       .result = local_values(parameter)});
    }
  }
  const ScopedValue<std::string_view> op(Recording::op, "the optimizer's step");
  Transfer(std::move(items)).finish();
}

}  // namespace tessera::detail
