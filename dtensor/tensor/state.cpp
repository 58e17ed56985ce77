#include <ATen/ATen.h>

#include <tessera/dtensor/support/error.h>
#include <tessera/dtensor/support/values.h>
#include <tessera/dtensor/tensor/state.h>

namespace tessera::detail {
namespace {

/// All wrappers on a device share one storage with no data. Given one each, autograd would see a
/// use count of 1 and accumulate in place into shards that other tensors alias.
const c10::Storage& shared_storage(c10::Device device) {
  const auto make = [](c10::Device where) {
    c10::Storage storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, where));
    storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
        "a distributed tensor has no memory of its own to read, print or serialise. Use "
        "tessera::full_tensor(tensor) or DistributedTensor(tensor).to_local().");
    return storage;
  };
  static const auto* const host = new c10::Storage(make(at::kCPU));
  if (device.is_cpu()) {
    return *host;
  }
  static std::mutex mutex;
  static auto* const others = new std::unordered_map<c10::Device, c10::Storage>;
  const std::scoped_lock lock(mutex);
  const auto found = others->find(device);
  return found != others->end() ? found->second : (*others)[device] = make(device);
}

}  // namespace

void TensorState::release_resources() {
  local.reset();
  base.reset();
  gatherer.reset();
  displaced.reset();
  original.reset();
  initializer = nullptr;
}

at::Tensor wrap(StatePtr state) {
  const auto& local = state->local;
  const auto& spec = *state->spec;
  const auto device = spec.marks.is_offloaded ? spec.mesh.world().device() : local.device();
  const auto backend = c10::computeDispatchKey(std::nullopt, at::kStrided, device);
  auto impl = c10::make_intrusive<c10::TensorImpl>(c10::Storage(shared_storage(device)),
                                                   c10::DispatchKeySet({backend, kDispatchKey}),
                                                   local.dtype());
  impl->set_sizes_and_strides(spec.layout.sizes, spec.strides);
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
