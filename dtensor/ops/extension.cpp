#include <unordered_set>

#include <ATen/ATen.h>

#include <tessera/dtensor/dispatch/shapes_only.h>
#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/extension.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/dtensor/tensor/transfer.h>
#include <tessera/runtime/kernels/random_field.h>
#include <tessera/runtime/random.h>
#include <tessera/runtime/support/hash.h>

namespace tessera::detail {
namespace {

void fill_with_zeros(const at::Tensor& target) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  target.zero_();
}

/// Null for a plain tensor.
const Spec* spec_or_null(const at::Tensor& tensor) {
  const auto* state = state_of(tensor);
  return state != nullptr ? state->spec.get() : nullptr;
}

/// The layout in which one of the ranks that shard a tensor, the `turn`-th, holds all of it.
Layout owned_layout(const Spec& spec, int64_t turn) {
  Layout layout = spec.layout;
  for (size_t axis = 0; axis < layout.axes.size(); ++axis) {
    if (layout.axes[axis].is_cut()) {
      layout.axes[axis] =
          AxisState::cut(0, Owners({{layout.sizes[0], turn % spec.grid().sizes[axis]}}));
      turn /= spec.grid().sizes[axis];
    }
  }
  return layout;
}

/// The layout in which the ranks that shard a tensor all shard its first dim.
Layout sliced_layout(const Spec& spec) {
  AxisMask others = 0;
  for (size_t axis = 0; axis < spec.layout.axes.size(); ++axis) {
    const auto& state = spec.layout.axes[axis];
    others |= state.is_cut() && state.dim != 0 ? axis_bit(axis) : 0;
  }
  return place(spec.layout, submesh(spec.mesh, others).flatten(), {Shard(0, {.balanced = true})},
               "Muon");
}

}  // namespace

const Grid* grid_holding(const at::Tensor& tensor) {
  const auto* spec = spec_or_null(tensor);
  return spec != nullptr ? &spec->grid() : nullptr;
}

AxisMask sharded_axes(const at::Tensor& tensor) {
  const auto* spec = spec_or_null(tensor);
  return spec != nullptr ? spec->layout.axes_where(&AxisState::is_cut) : 0;
}

bool is_sharded(const at::Tensor& tensor, int64_t dim) {
  const auto* spec = spec_or_null(tensor);
  return spec != nullptr && !spec->layout.cuts_of(c10::maybe_wrap_dim(dim, tensor.dim())).empty();
}

bool is_offloaded(const at::Tensor& tensor) {
  const auto* spec = spec_or_null(tensor);
  return spec != nullptr && spec->marks.is_offloaded;
}

Region local_region(const at::Tensor& tensor) {
  const auto* spec = spec_or_null(tensor);
  return spec != nullptr ? spec->region() : whole_region(tensor.sizes().vec());
}

const Group& replica_group(const at::Tensor& tensor) {
  const auto& grid = state_of(tensor)->spec->grid();
  return *grid.line(grid.all_axes() & ~sharded_axes(tensor)).group;
}

void overwrite(const at::Tensor& tensor, const std::function<at::Tensor(const Region&)>& source) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  if (auto* state = state_of(tensor)) {
    const auto& spec = *state->spec;
    if (!spec.grid().has_this_rank()) {
      return;
    }
    const auto values = source(spec.region()).reshape(spec.local_sizes);
    shard_to_overwrite(*state).copy_(
        move_shard(values, find_move(spec.mesh, spec.layout.reduced(), spec.layout)));
  } else {
    tensor.copy_(source(whole_region(tensor.sizes().vec())).reshape(tensor.sizes()));
  }
  mark_written(tensor);
}

at::Tensor local_values(const at::Tensor& tensor) {
  auto* state = state_of(tensor);
  return state != nullptr ? current_shard(*state) : tensor.detach();
}

void mark_written(const at::Tensor& tensor) {
  if (auto* state = state_of(tensor)) {
    note_write(*state);
  }
  tensor.unsafeGetTensorImpl()->bump_version();
}

at::Tensor filled_from(at::IntArrayRef sizes, at::ScalarType dtype,
                       std::function<at::Tensor(const Region&)> source) {
  if (!is_deferring() || c10::multiply_integers(sizes) < kSmallestDeferred) {
    return source(whole_region(sizes.vec()));
  }
  auto state = c10::make_intrusive<TensorState>(
      at::empty({0}, dtype), make_spec(*deferring_mesh, replicated_layout(*deferring_mesh, sizes)));
  state->initializer = [source = std::move(source)](const at::Tensor& target) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const auto& filled = *state_of(target);
    filled.local.copy_(source(filled.spec->region()));
  };
  return wrap(std::move(state));
}

void draw_normal(const at::Tensor& tensor, double mean, double deviation) {
  if (is_distributed_tensor(tensor)) {
    tensor.normal_(mean, deviation);
    return;
  }
  fill_random(tensor, local_region(tensor), tensor.sizes().vec(), next_random_key(), /*offset=*/0,
              normal_quantile(mean, deviation));
}

at::Tensor without_partials(const at::Tensor& tensor) {
  const auto* spec = spec_or_null(tensor);
  return spec != nullptr && spec->layout.axes_where(&AxisState::is_partial) != 0
             ? moved_to(tensor, make_spec(spec->mesh, spec->layout.reduced()))
             : tensor;
}

at::Tensor laid_out_as(const at::Tensor& tensor, const at::Tensor& model,
                       std::string_view operation) {
  const auto* state = state_of(model);
  return state != nullptr ? conform(tensor, state->spec, operation)
                          : full_tensor(tensor).to(model.device());
}

at::Tensor zeros_laid_out_as(const at::Tensor& model) {
  const auto* state = state_of(model);
  return state != nullptr ? allocate(state->spec, model.options()).zero_() : at::zeros_like(model);
}

at::Tensor deferred_zeros_like(const at::Tensor& model) {
  auto state =
      c10::make_intrusive<TensorState>(at::empty({0}, model.options()), state_of(model)->spec);
  state->initializer = &fill_with_zeros;
  return wrap(std::move(state));
}

bool is_deferred_zeros(const at::Tensor& tensor) {
  const auto* state = state_of(tensor);
  const auto* initializer =
      state != nullptr ? state->initializer.target<decltype(&fill_with_zeros)>() : nullptr;
  return initializer != nullptr && *initializer == &fill_with_zeros;
}

bool follows_layout_of(const at::Tensor& tensor, const at::Tensor& model) {
  return spec_or_null(tensor) == spec_or_null(model);
}

Tensors map_on_owners(const Tensors& models, const Tensors& shards,
                      const std::function<at::Tensor(const at::Tensor& whole)>& function,
                      bool by_slices) {
  // One all-to-all takes all the tensors to their owners, and another brings the results back.
  std::vector<Transfer::Item> there;
  std::vector<Transfer::Item> back;
  for (size_t index = 0; index < models.size(); ++index) {
    const auto& spec = *state_of(models[index])->spec;
    const auto owned =
        by_slices ? sliced_layout(spec) : owned_layout(spec, static_cast<int64_t>(index));
    there.push_back({shards[index], find_move(spec.mesh, spec.layout, owned)});
    back.push_back({{}, find_move(spec.mesh, owned, spec.layout)});
  }
  const auto wholes = Transfer(std::move(there)).finish();
  for (size_t index = 0; index < models.size(); ++index) {
    back[index].shard = function(wholes[index]);
  }
  return Transfer(std::move(back)).finish();
}

void claim_setting(const Tensors& parameters, double number) {
  std::unordered_set<uint64_t> grids;
  for (const auto& parameter : parameters) {
    if (const auto* state = state_of(parameter);
        state != nullptr && state->parameter && parameter.grad().defined()) {
      auto& history = state->parameter->history;
      history = mix(history, std::bit_cast<uint64_t>(number));
    }
    if (const auto* state = state_of(parameter);
        state != nullptr && grids.insert(state->spec->grid().id).second) {
      claim_value(state->spec->mesh, Claim::Kind::Numbers, std::bit_cast<uint64_t>(number),
                  /*is_made_by_all=*/true);
    }
  }
}

std::shared_ptr<void> skip_values() {
  return std::make_shared<ShapesOnly>();
}

}  // namespace tessera::detail
