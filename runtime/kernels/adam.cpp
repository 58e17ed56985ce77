#include <ATen/ATen.h>

#include <tessera/runtime/kernels/adam.h>

namespace tessera::detail {

void adam_by_ops(const AdamStep& step) {
  const auto gradients = step.gradient_factor.defined()
                             ? at::_foreach_mul(step.gradients, step.gradient_factor)
                             : step.gradients;
  const auto kernel =
      step.decouples_decay ? at::_ops::_fused_adamw_::call : at::_ops::_fused_adam_::call;
  kernel(step.parameters, gradients, step.averages, step.squares, {}, step.steps, step.rate,
         step.beta1, step.beta2, step.decay, step.epsilon, /*amsgrad=*/false, /*maximize=*/false,
         std::nullopt, std::nullopt);
  for (size_t index = 0; index < step.copies.size(); ++index) {
    if (step.copies[index].defined()) {
      step.copies[index].copy_(step.parameters[index]);
    }
  }
}

}  // namespace tessera::detail
