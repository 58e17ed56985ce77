#pragma once

#include <tessera/runtime/support/tensors.h>

namespace tessera::detail {

/// One step of Adam on tensors of one dtype and device. The tensors at one place in the lists have
/// the same strides, and no gaps.
struct AdamStep {
  Tensors parameters;
  Tensors gradients;
  Tensors averages;
  Tensors squares;
  /// 0-dim counts in fp32, which include this step.
  Tensors steps;
  /// Each that is defined gets its parameter's new values, in its own dtype.
  Tensors copies;
  /// If defined, a 0-dim tensor in fp32 by which the gradients count. They are not written.
  at::Tensor gradient_factor;
  double rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double decay = 0;
  bool decouples_decay = false;
};

void adam_by_ops(const AdamStep& step);

}  // namespace tessera::detail
