#include <ranges>

#include <torch/autograd.h>

#include <tessera/dtensor/support/scoped_value.h>
#include <tessera/dtensor/tensor/state.h>
#include <tessera/plans/moved_arguments.h>

namespace tessera::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Autograd's side of `copy_`, for two tensors on the same memory.
struct ShareHistory : torch::autograd::Function<ShareHistory> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& target,
                            const at::Tensor& /*source*/) {
    context->mark_dirty({target});
    context->set_materialize_grads(false);
    return target;
  }

  static variable_list backward(AutogradContext* /*context*/, const variable_list& gradients) {
    return {gradients[0].defined() ? at::zeros_like(gradients[0]) : at::Tensor(), gradients[0]};
  }
};

bool share_memory(const at::Tensor& original, const at::Tensor& moved) {
  auto* state = state_of(original);
  return state != nullptr && &state->owner() == &state_of(moved)->owner();
}

}  // namespace

MovedArguments::MovedArguments(const std::vector<ForwardHook>& hooks, Tensors& arguments) {
  const ScopedValue<MovedArguments*> scope(noting, this);
  for (const auto& hook : hooks) {
    hook(arguments);
  }
}

void MovedArguments::note(const at::Tensor& original, const at::Tensor& moved) {
  if (noting != nullptr) {
    noting->entries_.push_back(
        {original, moved, state_of(moved)->owner().writes, moved.grad_fn().get()});
  }
}

void MovedArguments::pass_on_writes() const {
  for (const auto& [original, moved, writes, history] : std::views::reverse(entries_)) {
    const bool has_new_history = moved.grad_fn().get() != history;
    if (!share_memory(original, moved)) {
      if (state_of(moved)->owner().writes != writes) {
        const at::AutoGradMode records(has_new_history);
        original.copy_(moved);
      }
    } else if (has_new_history) {
      // The values stay, so what the module has saved of them must still count as current.
      auto counter = original.unsafeGetTensorImpl()->version_counter();
      const auto version = counter.current_version();
      ShareHistory::apply(original, moved);
      counter.set_version(version);
      // A view notes the version at which its history was made, and must not keep the later one.
      std::ignore = original.grad_fn();
    }
  }
}

}  // namespace tessera::detail
