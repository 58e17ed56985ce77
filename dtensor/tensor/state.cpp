#include <ATen/ATen.h>

#include <tessera/dtensor/tensor/state.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/values.h>

namespace tessera::detail {
namespace {

/// The empty storage that all views of `root` share. The root keeps a reference of its own, since
/// autograd accumulates in place into a tensor whose storage has only one, and could then overwrite
/// a shard that another tensor uses.
const c10::Storage& family_storage(TensorState& root, c10::Device device) {
  if (!root.family || root.family.device() != device) {
    root.family = c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, device));
    root.family.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
        "a distributed tensor has no memory of its own to read, print or serialise. Use "
        "tessera::full_tensor(tensor) or DistributedTensor(tensor).to_local(). In backward, "
        "autograd also asks for it when a gradient passes between CUDA streams: run the whole "
        "forward pass and its backward on one stream.");
  }
  return root.family;
}

/// Whether the tensor is a single replicated element. Every rank has all of it, so it can expose
/// its real storage, which lets a loss be printed.
bool is_one_number(TensorState& state) {
  const auto& root = state.root();
  return &root == &state.owner() && root.local.numel() == 1 && root.spec->layout.is_replicated() &&
         !root.initializer;
}

}  // namespace

void TensorState::release_resources() {
  local.reset();
  base.reset();
  gatherer.reset();
  parameter.reset();
  family = {};
  attachments.clear();
  original.reset();
  initializer = nullptr;
}

void refuse_other_stage(TensorState& state) {
  if (const auto& owner = state.owner(); owner.parameter && !owner.spec->grid().has_this_rank()) {
    fail(
        "{} belongs to another stage of the pipeline, and rank {} is not in the mesh that holds "
        "it. Run the model through the Pipeline, read the tensor with Pipeline::gather, or name it "
        "in "
        "each segment that uses it.",
        owner.parameter->name, owner.spec->mesh.world().rank());
  }
}

at::Tensor wrap(StatePtr state) {
  const auto& local = state->local;
  const auto& spec = *state->spec;
  const auto device = spec.marks.is_offloaded ? spec.mesh.world().device() : local.device();
  const auto backend = c10::computeDispatchKey(std::nullopt, at::kStrided, device);
  const bool shows_memory = is_one_number(*state);
  auto impl = c10::make_intrusive<c10::TensorImpl>(
      c10::Storage(shows_memory ? local.storage() : family_storage(state->root(), device)),
      c10::DispatchKeySet({backend, kDispatchKey}), local.dtype());
  impl->set_sizes_and_strides(spec.layout.sizes, spec.strides,
                              shows_memory ? local.storage_offset() : 0);
  if (local.is_conj() || local.is_neg()) {
    impl->_set_conj(local.is_conj());
    impl->_set_neg(local.is_neg());
  }
  impl->set_backend_meta(std::move(state));
  return at::Tensor(std::move(impl));
}

at::Tensor wrap(at::Tensor local, SpecPtr spec) {
  if (local.sizes() != spec->local_sizes) {
    fail("a shard of shape {} does not fit {}, of which this rank holds {}.", local.sizes().vec(),
         spec->to_string(), spec->local_sizes);
  }
  if (!lies_as(local, spec->local_strides) || local._is_zerotensor() ||
      (spec->marks.is_offloaded && !local.is_cpu())) {
    local = allocate_shard(*spec, local.options()).copy_(local);
  }
  return wrap(c10::make_intrusive<TensorState>(std::move(local), std::move(spec)));
}

at::Tensor allocate_shard(const Spec& spec, at::TensorOptions options) {
  if (spec.marks.is_offloaded) {
    options = options.device(at::kCPU).pinned_memory(spec.mesh.world().device().is_cuda());
  }
  return at::empty_strided(spec.local_sizes, spec.local_strides, options);
}

at::Tensor allocate(SpecPtr spec, const at::TensorOptions& options) {
  auto local = allocate_shard(*spec, options);
  return wrap(std::move(local), std::move(spec));
}

void rebind(const at::Tensor& tensor, const at::Tensor& other) {
  tensor.unsafeGetTensorImpl()->shallow_copy_from(other.getIntrusivePtr());
}

}  // namespace tessera::detail
