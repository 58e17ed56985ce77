#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>

#include <tessera/dtensor/tensor/access.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/dtensor/tensor/lent_copies.h>
#include <tessera/dtensor/tensor/transfer.h>
#include <tessera/runtime/support/device.h>
#include <tessera/runtime/support/error.h>

namespace tessera::detail {
namespace {

at::Tensor values_for(const TensorState& to, const TensorState& from) {
  return move_shard(from.local, find_move(to.spec->mesh, from.spec->layout, to.spec->layout));
}

void copy_values(const TensorState& from, const TensorState& to) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  to.local.copy_(values_for(to, from));
}

/// Whether two elements may be one in memory, as after `expand` or `unfold`.
bool may_overlap(const Spec& spec) {
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> dims;
  for (size_t dim = 0; dim < spec.strides.size(); ++dim) {
    dims.emplace_back(spec.strides[dim], spec.layout.sizes[dim]);
  }
  std::ranges::sort(dims);
  int64_t reach = 0;
  for (const auto& [stride, size] : dims) {
    if (size > 1 && stride <= reach) {
      return true;
    }
    reach += stride * (size - 1);
  }
  return false;
}

/// `copy_values` for a target whose elements overlap in memory. The copy holds them separately, so
/// only changed elements are written back, or an unchanged one could undo a write.
void copy_changes(const TensorState& from, const TensorState& to) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  const auto& shard = to.local;
  const auto values = values_for(to, from).to(shard.device());
  const auto changed = ~at::isclose(values, shard, 0, 0, /*equal_nan=*/true);
  const auto span = static_cast<int64_t>(
      at::detail::computeStorageNbytes(shard.sizes(), shard.strides(), /*itemsize_bytes=*/1));
  const auto places =
      at::arange(span, shard.options().dtype(at::kLong)).as_strided(shard.sizes(), shard.strides());
  shard.as_strided({span}, {1})
      .index_put_({places.masked_select(changed)}, values.masked_select(changed));
}

at::Tensor move_within_grid(const at::Tensor& shard, const Spec& spec, const Layout& from,
                            const Layout& to) {
  return spec.grid().has_this_rank() ? move_shard(shard, find_move(spec.mesh, from, to)) : shard;
}

}  // namespace

bool is_stale(TensorState& state) {
  auto& owner = state.owner();
  return (owner.has_lent_copy && has_writes_to_collect(owner)) ||
         (owner.original &&
          (owner.original->changes() != owner.original_changes || is_stale(*owner.original)));
}

void bring_up_to_date(TensorState& state) {
  auto& owner = state.owner();
  if (const char* problem = state.root().why_unreadable) {
    fail("{}", problem);
  }
  if (state.root().has_lent_copy) {
    collect_writes(state.root());
  }
  if (owner.initializer) {
    const auto initializer = owner.initializer;
    shard_to_overwrite(owner);
    initializer(wrap(owner.local, owner.spec));
  } else if (owner.original && is_stale(owner)) {
    bring_up_to_date(*owner.original);
    copy_values(*owner.original, owner);
    owner.original_changes = owner.original->changes();
    owner.writes.add_op();
  }
}

void keep_equal(TensorState& copy, StatePtr original) {
  copy.original_changes = original->changes();
  copy.original = std::move(original);
}

const at::Tensor& shard_to_overwrite(TensorState& state) {
  if (std::exchange(state.initializer, nullptr)) {
    const c10::InferenceMode normal(false);
    state.local = allocate_shard(*state.spec, state.local.options());
  }
  return current_shard(state);
}

at::Tensor shard_on_device(TensorState& state) {
  const auto& spec = *state.spec;
  const auto& shard = current_shard(state);
  return spec.marks.is_offloaded ? send_to(spec.mesh.world().device(), shard) : shard;
}

void note_write(TensorState& state) {
  auto& owner = state.owner();
  owner.writes.add_op();
  if (owner.gatherer) {
    owner.gatherer->may_be_stale = true;
  }
  if (!owner.original) {
    return;
  }
  const bool overlaps = may_overlap(*owner.original->spec);
  (overlaps ? copy_changes : copy_values)(owner, *owner.original);
  note_write(*owner.original);
  // With overlap the copy stays stale: the write changed more elements of the original than of it.
  if (!overlaps) {
    owner.original_changes = owner.original->changes();
  }
}

SpecPtr spec_on(const at::Tensor& tensor, const DeviceMesh& mesh) {
  const auto* state = state_of(tensor);
  return state != nullptr ? state->spec : make_spec(mesh, replicated_layout(mesh, tensor.sizes()));
}

at::Tensor shard_under(const at::Tensor& tensor, const Spec& target, bool copy) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  TESSERA_CHECK(tensor.is_floating_point() || tensor.is_complex() ||
                    std::ranges::count(target.layout.axes, AxisState::partial(ReduceOp::Avg)) == 0,
                "Partial(avg) needs a floating dtype, not {}.",
                c10::toString(tensor.scalar_type()));
  auto* state = state_of(tensor);
  if (state != nullptr) {
    refuse_other_stage(*state);
  }
  const auto source = state != nullptr ? shard_on_device(*state) : tensor.alias();
  at::Tensor shard;
  if (state == nullptr) {
    claim_plain(target.mesh, tensor);
    const auto whole = replicated_layout(target.mesh, tensor.sizes());
    shard = target.grid().has_this_rank() ? move_within_grid(source, target, whole, target.layout)
                                          : source.new_empty({0});
  } else if (const auto& spec = *state->spec; spec.grid().id == target.grid().id) {
    shard = move_within_grid(source, target, spec.layout, target.layout);
  } else {
    const auto from = make_spec(spec.mesh, spec.layout.reduced());
    const auto to = make_spec(target.mesh, target.layout.reduced());
    shard = move_within_grid(source, spec, spec.layout, from->layout);
    shard =
        move_within_grid(move_between_grids(shard, *from, *to), target, to->layout, target.layout);
  }
  return copy && shard.is_alias_of(source) ? shard.clone(at::MemoryFormat::Contiguous) : shard;
}

at::Tensor moved_to(const at::Tensor& tensor, SpecPtr target) {
  if (const auto* state = state_of(tensor); state != nullptr && state->initializer) {
    auto deferred = c10::make_intrusive<TensorState>(state->local, std::move(target));
    deferred->initializer = state->initializer;
    return wrap(std::move(deferred));
  }
  const at::AutoDispatchBelowADInplaceOrView guard;
  auto shard = shard_under(tensor, *target, /*copy=*/true);
  return wrap(std::move(shard), std::move(target));
}

SpecPtr gathered_spec(const Spec& spec) {
  return make_spec(spec.mesh, spec.layout.replicated_on(spec.marks.storage),
                   {.is_weight = spec.marks.is_weight});
}

at::Tensor gather_storage(TensorState& state, at::ScalarType dtype) {
  if (state.gatherer) {
    if (auto gathered = state.gatherer->gather(state, dtype); gathered.defined()) {
      return gathered;
    }
  }
  const auto spec = gathered_spec(*state.spec);
  const auto move = find_move(spec->mesh, state.spec->layout, spec->layout);
  return wrap(move_shard(shard_on_device(state).to(dtype), move), spec);
}

}  // namespace tessera::detail
