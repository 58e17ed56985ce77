#pragma once

#include <tessera/dtensor/tensor/state.h>

// Reading, writing and moving distributed tensors below autograd.
namespace tessera::detail {

/// Whether `state` is a view of a copy whose original has changed since.
bool is_stale(TensorState& state);
void bring_up_to_date(TensorState& state);

/// The shard, ready to be read. This initialises a deferred tensor and refreshes a stale one.
inline const at::Tensor& current_shard(TensorState& state) {
  if (const auto& owner = state.owner(); owner.original || owner.initializer ||
                                         owner.has_lent_copy || owner.why_unreadable != nullptr) {
    bring_up_to_date(state);
  }
  return state.local;
}

/// The same, except that a deferred tensor is left uninitialised.
const at::Tensor& shard_to_overwrite(TensorState& state);

/// `current_shard`, or a copy on the world's device if it is offloaded.
at::Tensor shard_on_device(TensorState& state);

/// Counts a write to a shard, and passes it on to the original if the tensor is a copy. Every rank
/// must call it after each write.
void note_write(TensorState& state);

/// Makes `copy`, which has the values of `original`, follow its changes and pass on its own.
void keep_equal(TensorState& copy, StatePtr original);

/// The spec of a distributed tensor, or that of a plain one as replicated on `mesh`.
SpecPtr spec_on(const at::Tensor& tensor, const DeviceMesh& mesh);

/// The spec to which a parameter's gradient is reduced.
inline const SpecPtr& gradient_spec(const TensorState& state) {
  return state.parameter && state.parameter->updated_part ? state.parameter->updated_part
                                                          : state.spec;
}

/// The shard that `tensor`, distributed or plain, has under `target`. It may alias the tensor's own
/// unless `copy` is set. A plain tensor is claimed to be the same on all ranks.
at::Tensor shard_under(const at::Tensor& tensor, const Spec& target, bool copy = false);

/// A tensor with the values of `tensor` and the spec `target`, in memory of its own.
/// A deferred tensor stays deferred.
at::Tensor moved_to(const at::Tensor& tensor, SpecPtr target);

/// The tensor, all-gathered along its storage-only axes. It may be shared, so do not write to it.
at::Tensor gather_storage(TensorState& state, at::ScalarType dtype);
/// The spec of what `gather_storage` returns.
SpecPtr gathered_spec(const Spec& spec);

}  // namespace tessera::detail
