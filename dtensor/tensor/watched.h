#pragma once

#include <ATen/core/Tensor.h>

namespace tessera::detail {

/// A tensor, and its version when it was put aside.
struct Watched {
  explicit Watched(at::Tensor value);
  bool is_unchanged() const;

  at::Tensor tensor;
  uint64_t version;
};

}  // namespace tessera::detail
