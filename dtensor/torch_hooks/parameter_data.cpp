#include <ATen/ATen.h>

#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/dtensor/torch_hooks/kernels.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/library.h>
#include <tessera/runtime/support/scoped_value.h>

// `Module::to`, `vector_to_parameters` and many programs replace a parameter's data by `set_data`,
// which would undo its plan. `set_data` is not an op and cannot be intercepted, but it first calls
// the op `_has_compatible_shallow_copy_type`. Our kernel for that gives the new data the
// parameter's layout.
namespace tessera::detail {
namespace {

constexpr int64_t kWatchedElements = 256;

bool is_placed_as(const Spec& spec, const Spec& home) {
  return spec.grid().id == home.grid().id && spec.layout == home.layout &&
         spec.marks.storage == home.marks.storage && spec.marks.is_weight &&
         spec.marks.is_offloaded == home.marks.is_offloaded;
}

/// A test of whether the memory of `source` has been written, which does not keep it alive.
std::function<bool()> watch_for_writes(const at::Tensor& source) {
  if (auto* state = state_of(source)) {
    return [owner = c10::weak_intrusive_ptr<TensorState>(state->root().retained()),
            changes = state->root().changes()] {
      const auto alive = owner.lock();
      return alive && alive->changes() != changes;
    };
  }
  if (!source.is_cpu()) {
    return nullptr;
  }
  // Compare sampled values, since a tensor from `data()` has a version counter of its own.
  const auto read = [sizes = source.sizes().vec(), strides = source.strides().vec(),
                     offset = source.storage_offset(),
                     options = source.options()](const c10::Storage& storage) {
    return fingerprint(
        sample_of(at::empty({0}, options).set_(storage, offset, sizes, strides), kWatchedElements));
  };
  return [read, storage = source.storage().getWeakStorageImpl(), values = read(source.storage())] {
    auto alive = storage.lock();
    return alive && read(c10::Storage(std::move(alive))) != values;
  };
}

void place_as_parameter(const std::shared_ptr<ParameterRecord>& record, const at::Tensor& data) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  const ScopedValue<std::string_view> op(Recording::op, "set_data");
  const auto& home = record->home;
  claim_value(home->mesh, Claim::Kind::Numbers, 0, /*is_made_by_all=*/true);
  record->source_has_changed = nullptr;
  if (state_of(data) == nullptr || !is_placed_as(*state_of(data)->spec, *home)) {
    record->source_has_changed = watch_for_writes(data);
    // In one process, too, `data` is the parameter's memory from here on.
    rebind(data, moved_to(data, home));
  }
  auto& state = *state_of(data);
  state.parameter = record;
  if (record->gatherer && !state.base) {
    record->gatherer->replace(*record, state);
  }
}

bool prepare_for_set_data(const at::Tensor& self, const at::Tensor& data) {
  const auto* state = state_of(self);
  const auto* given = state_of(data);
  if (state != nullptr && state->parameter && given != state) {
    const bool is_another =
        given != nullptr && given->parameter && given->parameter != state->parameter;
    const bool fits = data.layout() == at::kStrided && !data.is_nested() && !data.is_meta() &&
                      !data.is_quantized() && data.sizes() == self.sizes();
    if (fits && !is_another && state->spec->grid().has_this_rank()) {
      place_as_parameter(state->parameter, data);
    }
  }
  return at::native::_has_compatible_shallow_copy_type(self, data);
}

}  // namespace

void install_parameter_data() {
  for (const auto key :
       {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA, kDispatchKey}) {
    lasting_library(torch::Library::IMPL, "aten", key)
        .impl("_has_compatible_shallow_copy_type", prepare_for_set_data);
  }
}

}  // namespace tessera::detail
