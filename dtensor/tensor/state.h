#pragma once

#include <ATen/core/Tensor.h>

#include <tessera/dtensor/tensor/spec.h>
#include <tessera/dtensor/tensor/version.h>
#include <tessera/runtime/support/attachments.h>

namespace tessera::detail {

/// Marks distributed tensors. It lies below autograd, and LibTorch has no kernels for it.
constexpr auto kDispatchKey = c10::DispatchKey::CustomRNGKeyId;

struct TensorState;
using StatePtr = c10::intrusive_ptr<TensorState>;

/// A cheaper way to undo a tensor's storage-only cuts than a collective of its own.
class Gatherer {
 public:
  virtual ~Gatherer() = default;
  /// The gathered tensor in `dtype`, or an undefined one to decline.
  virtual at::Tensor gather(TensorState& state, at::ScalarType dtype) = 0;
  /// Lets `next` take the place of a parameter's earlier state, which `set_data` is replacing.
  virtual void replace(const struct ParameterRecord& /*parameter*/, TensorState& /*next*/) {}
  /// Says that `to_local` has handed out the shard, so that the program may write to it.
  virtual void expose(const TensorState& /*state*/) {}

  /// Set whenever `changes` rises, or may come to, for a tensor that it gathers.
  bool may_be_stale = true;
};

/// What stays with a distributed parameter when `set_data` gives it another state.
struct ParameterRecord {
  std::string name;
  /// Where a plan has placed it.
  SpecPtr home;
  std::shared_ptr<Gatherer> gatherer;
  /// Set if `set_data` had to copy its tensor. In one process, writes to that reach the parameter.
  std::function<bool()> source_has_changed;
  /// The state's counts of writes when an op last used it.
  uint64_t seen_op_writes = 0;
  uint64_t seen_writes = 0;
  /// A hash of the ops and the rates that have changed it. Meshes that each hold it compare this.
  uint64_t history = 0;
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
  /// A gathered copy is current while this stays the same.
  uint64_t changes() { return owner().writes.total(); }

  at::Tensor local;
  SpecPtr spec;
  StatePtr base;
  std::shared_ptr<Gatherer> gatherer;
  /// Null unless this is a parameter that a plan has placed.
  std::shared_ptr<ParameterRecord> parameter;
  /// What the layers above know about this very tensor. Its views do not inherit it.
  Attachments attachments;
  /// For a 0-dim tensor: a hash of the plain numbers that went into it. Ranks may compute on a loss
  /// with numbers of their own, so these are claimed only when the tensor meets a larger one.
  uint64_t unclaimed_numbers = 0;

  // The rest is used in owners alone.

  WriteCount writes;
  /// A view that needed communication is a view of a copy of this, kept equal to it.
  StatePtr original;
  uint64_t original_changes = 0;
  /// Set in a root while `to_local` has handed out the memory of such a copy of it.
  bool has_lent_copy = false;
  /// Set while the values are kept elsewhere, so that a use must fail. It is the error's message.
  const char* why_unreadable = nullptr;
  /// What `storage()` gives for all the views of a root, so that `is_alias_of` is true of just
  /// them.
  c10::Storage family;
  /// Fills a tensor whose construction was put off. Until then `local` holds nothing.
  std::function<void(const at::Tensor&)> initializer;
  /// True until a parameter, or a cast of it, has met a plain input, which ranks then compare.
  std::shared_ptr<bool> awaits_input_check;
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
/// An uninitialised shard, and a tensor on one.
at::Tensor allocate_shard(const Spec& spec, at::TensorOptions options);
at::Tensor allocate(SpecPtr spec, const at::TensorOptions& options);

/// Makes `tensor` stand for `other`'s state and shape, keeping its identity and autograd history.
void rebind(const at::Tensor& tensor, const at::Tensor& other);

}  // namespace tessera::detail
