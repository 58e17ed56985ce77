#include <torch/autograd.h>

#include <tessera/plans/hooks/gradient_hook.h>

namespace tessera::detail {

void before_each_gradient(const at::Tensor& parameter,
                          std::function<void(const at::Tensor&)> hook) {
  if (!parameter.defined() || parameter.is_inference() ||
      !(parameter.is_floating_point() || parameter.is_complex())) {
    return;
  }
  // A tensor takes hooks only while it requires a gradient.
  const bool is_trainable = parameter.requires_grad();
  parameter.requires_grad_(true).register_hook(std::move(hook));
  parameter.requires_grad_(is_trainable);
}

}  // namespace tessera::detail
