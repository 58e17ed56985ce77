#include <tessera/dtensor/tensor/access.h>
#include <tessera/dtensor/tensor/shards.h>
#include <tessera/dtensor/tensor/transfer.h>

namespace tessera::detail {

void overwrite(const at::Tensor& tensor, const std::function<at::Tensor(const Region&)>& source) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  if (auto* state = state_of(tensor)) {
    const auto& spec = *state->spec;
    if (!spec.grid().has_this_rank()) {
      return;
    }
    const auto values = source(spec.region()).reshape(spec.local_sizes);
    shard_to_overwrite(*state).copy_(
        move_shard(values, plan_move(spec.mesh, spec.layout.reduced(), spec.layout)));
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

}  // namespace tessera::detail
