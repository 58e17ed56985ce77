#include <c10/util/Synchronized.h>

#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/plans/boundary.h>
#include <tessera/plans/hooks.h>
#include <tessera/plans/hooks/module_hooks.h>
#include <tessera/plans/hooks/moved_arguments.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/hash.h>

namespace tessera {

using namespace detail;

namespace {

/// The last input of a column-parallel layer, and its replicated form. Layers with the same input,
/// such as Q, K and V, reuse that, and so share one collective each way.
struct SharedBoundary {
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> input;
  uint64_t signature;
  /// The replicated input, dropped once its gradient has arrived. An optimizer may then write the
  /// input without raising its version, and the graph must not keep a dropped model alive.
  std::shared_ptr<c10::Synchronized<at::Tensor>> output;
  std::vector<const void*> layers;
};

thread_local std::optional<SharedBoundary> last_shared;

/// Sibling layers use the same gathered activation one after another, so the last one is kept.
class ActivationGatherer final : public Gatherer {
 public:
  ~ActivationGatherer() override {
    const std::scoped_lock lock(mutex);
    if (holder == this) {
      holder = nullptr;
    }
  }

  at::Tensor gather(TensorState& state, at::ScalarType dtype) override {
    const std::scoped_lock lock(mutex);
    if (holder != this || changes_ != state.changes()) {
      if (holder != nullptr) {
        holder->gathered_.reset();
      }
      gathered_ = moved_to(wrap(state.retained()), gathered_spec(*state.spec));
      changes_ = state.changes();
      holder = this;
    }
    return gathered_.to(dtype);
  }

 private:
  static inline std::recursive_mutex mutex;
  static inline ActivationGatherer* holder = nullptr;
  at::Tensor gathered_;
  uint64_t changes_ = 0;
};

/// The tensor's spec on the grid of `mesh`, without storage-only cuts.
SpecPtr spec_in_use(const at::Tensor& tensor, const DeviceMesh& mesh) {
  const auto spec = spec_on(tensor, mesh);
  if (spec->grid().id != grid_of(mesh).id) {
    return make_spec(mesh, replicated_layout(mesh, tensor.sizes()));
  }
  const AxisMask own = mask_of(spec->mesh);
  return (mask_of(mesh) & ~own) == 0
             ? spec
             : make_spec(submesh(mesh, own | mask_of(mesh)), spec->layout, spec->marks);
}

bool is_cut_as(const Spec& spec, const DeviceMesh& mesh, const Placement& placement) {
  const auto* shard = std::get_if<Shard>(&placement);
  if (shard == nullptr || shard->options != ShardOptions{}) {
    return false;
  }
  const int64_t dim = shard->dim < 0 ? shard->dim + std::ssize(spec.layout.sizes) : shard->dim;
  return std::ranges::all_of(MeshState::of(mesh).axes[0].parts, [&](size_t axis) {
    return spec.grid().sizes[axis] == 1 || spec.layout.axes[axis].cuts(dim);
  });
}

/// Gives `spec` the tensor's stride order, which decides what `view` allows and whether
/// `contiguous` copies.
SpecPtr in_order_of(const at::Tensor& tensor, const SpecPtr& spec) {
  return tensor.is_contiguous() || !tensor.is_non_overlapping_and_dense()
             ? spec
             : make_spec(spec->mesh, spec->layout, spec->marks, tensor.strides().vec());
}

at::Tensor pin_to(const at::Tensor& tensor, const DeviceMesh& mesh, const SpecPtr& target) {
  if (state_of(tensor) == nullptr && is_first_hooked_call) {
    check_plain_input(tensor, grid_of(mesh), Recording::module);
  }
  const bool is_view = MovedArguments::needs_view(tensor);
  auto pinned =
      (is_view ? moved_view : relayout)(tensor, in_order_of(tensor, target), mask_of(mesh), "plan");
  set_pinned_axes(pinned, mask_of(mesh));
  if (!is_view) {
    MovedArguments::note(tensor, pinned);
  }
  return pinned;
}

}  // namespace

at::Tensor pin_layout(const at::Tensor& tensor, const DeviceMesh& mesh,
                      const std::optional<Placement>& placement) {
  const auto spec = spec_in_use(tensor, mesh);
  if (!placement || is_cut_as(*spec, mesh, *placement)) {
    return pin_to(tensor, mesh, spec);
  }
  auto layout = place(spec->layout, mesh, {*placement}, "parallelize_module");
  layout = tensor.dim() == 0 ? layout.reduced() : layout;
  return pin_to(tensor, mesh, layout == spec->layout ? spec : make_spec(spec->mesh, layout));
}

at::Tensor detail::pin_shared(const at::Tensor& tensor, const DeviceMesh& mesh, const void* layer) {
  const AxisMask axes = mask_of(mesh);
  auto* state = state_of(tensor);
  if (state != nullptr && (axes & ~pinned_axes(tensor)) == 0) {
    const auto& spec = *state->spec;
    const AxisMask whole = spec.layout.axes_where(&AxisState::is_replicated) | spec.marks.storage;
    if ((axes & ~whole) == 0) {
      return tensor;
    }
  }
  const bool tracks = at::GradMode::is_enabled() && tensor.requires_grad();
  if (state == nullptr && !tracks) {
    return tensor;
  }
  uint64_t signature = mix(MeshState::of(mesh).hash, tracks ? 1 : 0);
  signature = mix(signature, c10::InferenceMode::is_enabled() ? 1 : 0);
  signature = mix(signature, version_of(tensor));
  const void* values = state != nullptr ? state : tensor.const_data_ptr();
  signature = mix(signature, reinterpret_cast<uintptr_t>(values));
  signature = mix(signature, MovedArguments::needs_view(tensor) ? 1 : 0);
  // A layer that is seen twice is in a new pass. It must not reuse the kept tensor, since the input
  // may have been written through a raw pointer in between.
  if (last_shared && last_shared->input._unsafe_get_target() == tensor.unsafeGetTensorImpl() &&
      last_shared->signature == signature && std::ranges::count(last_shared->layers, layer) == 0) {
    last_shared->layers.push_back(layer);
    if (auto kept = last_shared->output->withLock([](const at::Tensor& held) { return held; });
        kept.defined()) {
      if (!MovedArguments::needs_view(tensor)) {
        MovedArguments::note(tensor, kept);
      }
      return kept;
    }
  }
  auto output = pin_layout(tensor, mesh, Replicate());
  const auto slot = std::make_shared<c10::Synchronized<at::Tensor>>(output);
  last_shared = {
      decltype(SharedBoundary::input)(tensor.getIntrusivePtr()), signature, slot, {layer}};
  if (tracks) {
    output.register_hook([weak = std::weak_ptr(slot)](const at::Tensor& /*gradient*/) {
      if (const auto spent = weak.lock()) {
        spent->withLock([](at::Tensor& kept) { kept.reset(); });
      }
    });
  }
  return output;
}

void detail::forget_shared_boundary() {
  last_shared.reset();
}

at::Tensor detail::pin_as_shard(const at::Tensor& tensor, const DeviceMesh& mesh) {
  const auto spec = spec_in_use(tensor, mesh);
  const AxisMask cut = spec->layout.axes_where(&AxisState::is_cut) & mask_of(mesh);
  if (cut == 0) {
    return pin_layout(tensor, mesh, Replicate());
  }
  auto pinned = pin_to(tensor, mesh, make_spec(spec->mesh, spec->layout, {.storage = cut}));
  state_of(pinned)->gatherer = std::make_shared<ActivationGatherer>();
  return pinned;
}

}  // namespace tessera
