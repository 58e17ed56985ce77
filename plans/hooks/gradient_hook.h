#pragma once

#include <functional>

#include <ATen/core/Tensor.h>

namespace tessera::detail {

/// Has `hook` see each gradient that comes for the parameter, even if it is frozen now.
void before_each_gradient(const at::Tensor& parameter, std::function<void(const at::Tensor&)> hook);

}  // namespace tessera::detail
