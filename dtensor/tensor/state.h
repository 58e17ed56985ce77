#pragma once

#include <ATen/core/Tensor.h>

#include <tessera/dtensor/tensor/spec.h>
#include <tessera/dtensor/tensor/version.h>
#include <tessera/runtime/support/attachments.h>

namespace tessera::detail {

/// Marks distributed tensors. It lies below autograd, and LibTorch has no kernels for it.
constexpr auto kDispatchKey = c10::DispatchKey::CustomRNGKeyId;

struct TensorState;
struct WeightBoundary;
using StatePtr = c10::intrusive_ptr<TensorState>;

/// All-gathers a tensor's storage-only shards more cheaply than a collective of its own would, as
/// an FSDP unit does for all its parameters at once.
class Gatherer {
 public:
  virtual ~Gatherer() = default;
  /// The gathered tensor in `dtype`, or an undefined one to decline.
  virtual at::Tensor gather(TensorState& state, at::ScalarType dtype) = 0;
  /// Lets `next` take the place of a parameter's earlier state, which `set_data` is replacing.
  virtual void replace(const struct ParameterRecord& /*parameter*/, TensorState& /*next*/) {}
  /// Says that `to_local` has handed out the shard, so that the program may write to it.
  virtual void expose(const TensorState& /*state*/) {}

  /// Set when a tensor that it gathers has been written, or may be written without notice, so that
  /// gathered copies must be checked before they are reused.
  bool may_be_stale = true;
};

/// What stays with a distributed parameter when `set_data` gives it another state.
struct ParameterRecord {
  std::string name;
  /// The spec that a plan gave the parameter, which `set_data` keeps.
  SpecPtr home;
  /// Set if replicas share the update: the spec of the gradient, and of the part that each updates.
  SpecPtr updated_part;
  std::shared_ptr<Gatherer> gatherer;
  /// Set if `set_data` had to copy its argument. Tells whether that argument has been written
  /// since: in one process the write would reach the parameter, but here it cannot.
  std::function<bool()> source_has_changed;
  /// The counts of writes, by ops and by other means, when an op last used the parameter.
  uint64_t seen_op_writes = 0;
  uint64_t seen_writes = 0;
  /// A hash of the ops and learning rates that have updated the parameter. Meshes that each hold a
  /// copy compare it, to check that they update alike.
  uint64_t history = 0;
  /// Set if a style wants boundaries around the products that use the parameter.
  std::shared_ptr<const WeightBoundary> boundary;
};

/// What makes an at::Tensor of the global shape a distributed one.
/// Shallow copies of the tensor share it, so its spec never changes.
struct TensorState final : c10::BackendMeta {
  TensorState(at::Tensor local, SpecPtr spec) : local(std::move(local)), spec(std::move(spec)) {}
  void release_resources() override;

  /// The state that owns the memory: this one, unless it is a view.
  TensorState& owner() { return base ? *base : *this; }
  /// The owner of the tensor that this is a view of, even where the view is of a copy.
  TensorState& root() { return owner().original ? owner().original->root() : owner(); }
  StatePtr retained() { return StatePtr::reclaim_copy(this); }
  /// The count of writes to this memory. A gathered copy is current while it stays the same.
  uint64_t changes() { return owner().writes.total(); }
  /// The boundary of the parameter that this is, or is a view or a cast of. Null if there is none.
  const std::shared_ptr<const WeightBoundary>& boundary() {
    return root().parameter ? root().parameter->boundary : root().inherited_boundary;
  }

  at::Tensor local;
  SpecPtr spec;
  StatePtr base;
  std::shared_ptr<Gatherer> gatherer;
  /// Null unless this is a parameter that a plan has placed.
  std::shared_ptr<ParameterRecord> parameter;
  /// What the layers above know about this very tensor. Its views do not inherit it.
  Attachments attachments;
  /// For a 0-dim tensor: a hash of the plain numbers that went into it. A rank may scale a loss by
  /// its own number for a log, so ranks compare the hash only when the tensor meets a larger one.
  uint64_t unclaimed_numbers = 0;

  // The remaining members are used only in a state that owns its memory, and not in a view.

  WriteCount writes;
  /// Set if this state is a redistributed copy, made for a view that needed communication: the
  /// tensor that was copied. Writes to either are passed on to the other.
  StatePtr original;
  uint64_t original_changes = 0;
  /// Set in a root while `to_local` has handed out the memory of such a copy of it.
  bool has_lent_copy = false;
  /// Set while the values are kept elsewhere, so that a use must fail. It is the error's message.
  const char* why_unreadable = nullptr;
  /// What `storage()` gives for all the views of a root, so that `is_alias_of` is true of just
  /// them.
  c10::Storage family;
  /// Fills a deferred tensor on its first use. Until then `local` holds nothing.
  std::function<void(const at::Tensor&)> initializer;
  /// True until a parameter, or a cast of it, has met a plain input, which ranks then compare.
  std::shared_ptr<bool> awaits_input_check;
  /// In a cast of a parameter, that parameter's boundary.
  std::shared_ptr<const WeightBoundary> inherited_boundary;
};

/// Null for a plain tensor.
inline TensorState* state_of(const at::Tensor& tensor) {
  return tensor.key_set().has(kDispatchKey)
             ? static_cast<TensorState*>(tensor.unsafeGetTensorImpl()->get_backend_meta())
             : nullptr;
}

/// Throws if the tensor is a parameter of another pipeline stage, of which this rank has no part.
void refuse_other_stage(TensorState& state);

/// A new tensor, with no autograd history, on this state.
at::Tensor wrap(StatePtr state);
/// The same on a new state. `local` is copied if it has no memory, or if its dims are not in the
/// spec's order there.
at::Tensor wrap(at::Tensor local, SpecPtr spec);
/// Allocate an uninitialised shard, and a distributed tensor with such a shard.
at::Tensor allocate_shard(const Spec& spec, at::TensorOptions options);
at::Tensor allocate(SpecPtr spec, const at::TensorOptions& options);

/// Makes `tensor` stand for `other`'s state and shape, keeping its identity and autograd history.
void rebind(const at::Tensor& tensor, const at::Tensor& other);

}  // namespace tessera::detail
