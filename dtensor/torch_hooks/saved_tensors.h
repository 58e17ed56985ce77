#pragma once

#include <functional>

#include <ATen/core/Tensor.h>

#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {

/// While it lives, each tensor that autograd saves on this thread goes to `pack` instead. Backward
/// gets it from the function that `pack` returns. This replaces LibTorch's autograd engine with a
/// subclass, so it cannot be used inside a Python process.
class SavedTensorHooks {
 public:
  using Unpack = std::function<at::Tensor()>;
  using Pack = std::function<Unpack(const at::Tensor&)>;

  explicit SavedTensorHooks(Pack pack);

 private:
  ScopedValue<Pack> scope_;
};

}  // namespace tessera::detail
