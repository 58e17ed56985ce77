#include <tessera/dtensor/tensor/access.h>
#include <tessera/plans/gradients/gradient_memory.h>

namespace tessera::detail {
namespace {

bool is_laid_out_as(const Spec& spec, const Spec& home) {
  return spec.grid().id == home.grid().id && spec.layout == home.layout &&
         spec.marks.is_offloaded == home.marks.is_offloaded;
}

/// Ranks may answer differently, so no collective depends on it.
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
      owner.displaced && owner.spec->hash == state->spec->hash) {
    return owner.displaced;
  }
  if (state->displaced || state->owner().original || !is_laid_out_as(*state->spec, home)) {
    return state->displaced;
  }
  const bool is_seen = c10::raw::intrusive_ptr::use_count(state) > 1 || state->base ||
                       state->local.storage().use_count() > 1;
  return is_seen ? state->retained() : nullptr;
}

}  // namespace

void relocate_gradient(const at::Tensor& gradient, const at::Tensor& moved, const Spec& home) {
  auto& next = *state_of(moved);
  next.displaced = memory_to_return_to(gradient, home);
  const bool returns = next.displaced && is_laid_out_as(*next.spec, home);
  if (next.displaced) {
    next.displaced->owner().is_displaced = !returns;
  }
  if (returns) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto& memory = shard_to_overwrite(*next.displaced).copy_(next.local);
    note_write(*next.displaced);
    if (memory.strides() == next.local.strides()) {
      next.local = memory;
      next.base = std::exchange(next.displaced, {})->owner().retained();
    }
  }
  gradient.set_data(wrap(next.retained()));
}

}  // namespace tessera::detail
