#include <tessera/dtensor/tensor/access.h>
#include <tessera/plans/gradients/gradient_memory.h>

namespace tessera::detail {
namespace {

constexpr const char* kSumIsPending =
    "this is a view of a gradient whose sum over the ranks is still to come, as under "
    "NoGradientSync. Use the parameter's grad() itself, or wait for that sum.";

/// The memory that a gradient had before it left its parameter's layout. Views may still point
/// there, so the gradient is copied back once it has that layout again.
struct DisplacedMemory {
  StatePtr state;
};

StatePtr displaced_by(const TensorState& gradient) {
  const auto* memory = gradient.attachments.find<DisplacedMemory>();
  return memory != nullptr ? memory->state : nullptr;
}

bool is_laid_out_as(const Spec& spec, const Spec& home) {
  return spec.grid().id == home.grid().id && spec.layout == home.layout &&
         spec.marks.is_offloaded == home.marks.is_offloaded;
}

/// The memory that the gradient must go back to because other tensors view it, or null. The result
/// may differ between ranks, so no collective may depend on it.
StatePtr memory_to_return_to(const at::Tensor& gradient, const Spec& home) {
  auto* state = state_of(gradient);
  if (state == nullptr) {
    return home.layout.is_replicated() && !home.marks.is_offloaded &&
                   gradient.storage().use_count() > 1
               ? c10::make_intrusive<TensorState>(gradient.tensor_data(),
                                                  spec_on(gradient, home.mesh))
               : nullptr;
  }
  // `zero_grad(false)` replaces a gradient with an alias of all of it.
  if (const auto& owner = state->owner();
      displaced_by(owner) && owner.spec->hash == state->spec->hash) {
    return displaced_by(owner);
  }
  if (displaced_by(*state) || state->owner().original || !is_laid_out_as(*state->spec, home)) {
    return displaced_by(*state);
  }
  const bool is_seen = c10::raw::intrusive_ptr::use_count(state) > 1 || state->base ||
                       state->local.storage().use_count() > 1;
  return is_seen ? state->retained() : nullptr;
}

}  // namespace

void relocate_gradient(const at::Tensor& gradient, const at::Tensor& moved, const Spec& home) {
  auto& next = *state_of(moved);
  auto displaced = memory_to_return_to(gradient, home);
  const bool returns = displaced && is_laid_out_as(*next.spec, home);
  if (displaced) {
    displaced->owner().why_unreadable = returns ? nullptr : kSumIsPending;
  }
  if (returns) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto& memory = shard_to_overwrite(*displaced).copy_(next.local);
    note_write(*displaced);
    if (memory.strides() == next.local.strides()) {
      next.local = memory;
      next.base = std::exchange(displaced, {})->owner().retained();
    }
  }
  if (displaced) {
    next.attachments.get<DisplacedMemory>().state = std::move(displaced);
  }
  gradient.set_data(wrap(next.retained()));
}

}  // namespace tessera::detail
