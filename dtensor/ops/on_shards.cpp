#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/ops/on_shards.h>

namespace tessera::detail {

std::optional<DeviceMesh> common_mesh_of(std::initializer_list<at::Tensor> tensors) {
  const auto* found = std::ranges::find_if(tensors, is_distributed_tensor);
  return found != tensors.end() ? std::optional(state_of(*found)->spec->mesh) : std::nullopt;
}

Layout layout_in_use(const at::Tensor& tensor, const DeviceMesh& mesh) {
  const auto spec = spec_on(tensor, mesh);
  return spec->grid().id == grid_of(mesh).id
             ? spec->layout.reduced().replicated_on(spec->marks.storage)
             : replicated_layout(mesh, tensor.sizes());
}

at::Tensor shard_in_use(const at::Tensor& weight, const Spec& spec, at::ScalarType dtype) {
  const at::NoGradGuard no_grad;
  auto* state = state_of(weight);
  const bool is_stored = state != nullptr && state->spec->marks.storage != 0;
  return shard_under(is_stored ? gather_storage(*state, dtype) : weight.to(dtype), spec);
}

at::Tensor gradient_for(const at::Tensor& weight, const at::Tensor& shard, const SpecPtr& spec) {
  const auto gradient = wrap(shard, spec);
  return is_distributed_tensor(weight) ? gradient : full_tensor(gradient);
}

}  // namespace tessera::detail
