#pragma once

#include <tessera/pipeline/pipeline.h>

// The two halves of `clip_grad_norm`, so that an optimizer's kernel can do the second.
namespace tessera::detail {

/// Both are plain 0-dim tensors.
struct Clipping {
  at::Tensor norm;
  /// What the gradients must be multiplied by.
  at::Tensor factor;
};

Clipping measure_clipping(const Pipeline& pipeline, double max_norm);

void scale_gradients(const Tensors& gradients, const at::Tensor& factor);

}  // namespace tessera::detail
