#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace tessera {

using Tensors = std::vector<at::Tensor>;

}  // namespace tessera
