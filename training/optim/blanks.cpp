#include <cstdlib>

#include <ATen/ATen.h>

#include <tessera/dtensor/tensor/access.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/weak_tensor_map.h>
#include <tessera/training/optim/blanks.h>

namespace tessera::detail {
namespace {

WeakTensorMap<bool>& plain_blanks() {
  static WeakTensorMap<bool> blanks;
  return blanks;
}

void fill_with_zeros(const at::Tensor& target) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  target.zero_();
}

using Initializer = decltype(&fill_with_zeros);

}  // namespace

at::Tensor blank_like(const at::Tensor& model) {
  if (const auto* state = state_of(model)) {
    auto blank = c10::make_intrusive<TensorState>(at::empty({0}, model.options()), state->spec);
    blank->initializer = &fill_with_zeros;
    return wrap(std::move(blank));
  }
  // The system gives calloc's pages memory only when they are written.
  void* zeros = std::calloc(model.numel() + 1, model.element_size());
  TESSERA_CHECK(zeros != nullptr, "no memory for an optimizer's state of shape {}.", model.sizes());
  auto blank = at::from_blob(zeros, model.sizes(), std::free, model.options().device(at::kCPU));
  plain_blanks().set(blank, true);
  return blank;
}

bool is_blank(const at::Tensor& tensor) {
  if (const auto* state = state_of(tensor)) {
    const auto* initializer = state->initializer.target<Initializer>();
    return initializer != nullptr && *initializer == &fill_with_zeros;
  }
  return plain_blanks().find(tensor) && at::count_nonzero(tensor).item<int64_t>() == 0;
}

}  // namespace tessera::detail
