#include <tessera/dtensor/tensor/state.h>
#include <tessera/dtensor/tensor/watched.h>

namespace tessera::detail {
namespace {

/// LibTorch's optimizers write past the version counter, but not past our count.
uint64_t version_of(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_inference()) {
    return 0;
  }
  auto* state = state_of(tensor);
  return tensor._version() + (state != nullptr ? state->owner().writes : 0);
}

}  // namespace

Watched::Watched(at::Tensor value) : tensor(std::move(value)), version(version_of(tensor)) {}

bool Watched::is_unchanged() const {
  return version_of(tensor) == version;
}

}  // namespace tessera::detail
