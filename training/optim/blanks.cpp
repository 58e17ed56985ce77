#include <cstdlib>

#include <ATen/ATen.h>

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/extension.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/weak_tensor_map.h>
#include <tessera/training/optim/blanks.h>

namespace tessera::detail {
namespace {

WeakTensorMap<bool>& plain_blanks() {
  static WeakTensorMap<bool> blanks;
  return blanks;
}

}  // namespace

at::Tensor blank_like(const at::Tensor& model) {
  if (is_distributed_tensor(model)) {
    return deferred_zeros_like(model);
  }
  // The system gives calloc's pages memory only when they are written.
  void* zeros = std::calloc(model.numel() + 1, model.element_size());
  TESSERA_CHECK(zeros != nullptr, "no memory for an optimizer's state of shape {}.", model.sizes());
  auto blank = at::from_blob(zeros, model.sizes(), std::free, model.options().device(at::kCPU));
  plain_blanks().set(blank, true);
  return blank;
}

bool is_blank(const at::Tensor& tensor) {
  if (is_distributed_tensor(tensor)) {
    return is_deferred_zeros(tensor);
  }
  return plain_blanks().find(tensor) && at::count_nonzero(tensor).item<int64_t>() == 0;
}

}  // namespace tessera::detail
