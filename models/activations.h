#pragma once

#include <ATen/core/Tensor.h>

namespace tessera::models {

using Activation = at::Tensor (*)(const at::Tensor&);

/// The function that `transformers` gives this name. An unknown one is an error that names `key`.
Activation activation_named(const std::string& name, const char* key = "hidden_act");

}  // namespace tessera::models
