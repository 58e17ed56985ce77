#pragma once

#include <tessera/pipeline/pipeline.h>
#include <tessera/plans/state_dict.h>

namespace tessera {

/// Scales the gradients so that their joint 2-norm is at most `max_norm`, and returns the norm that
/// they had, as a plain 0-dim tensor. They may be plain or on any meshes, at one collective a mesh.
/// Parameters of a pipelined model are measured over all its stages, so every rank must call it.
/// A parameter that is listed twice counts once. A norm that is not finite leaves them unchanged.
at::Tensor clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm);
/// The same over all stages, in one collective. A weight that several hold counts once.
at::Tensor clip_grad_norm(const Pipeline& pipeline, double max_norm);

/// Keeps fp16 gradients from underflowing. Its decisions rest on the global gradient norm, so every
/// rank makes the same.
class LossScaler {
 public:
  /// When it is not enabled, the scale is always 1.
  explicit LossScaler(bool enabled = true);

  /// Multiply the loss by this before backward.
  double scale() const { return enabled_ ? scale_.item<double>() : 1; }
  /// Divides the gradients by the scale.
  void unscale(const std::vector<at::Tensor>& parameters) const;
  /// Adapts the scale to a step's gradient norm. True if the gradients overflowed and a smaller
  /// scale may help, in which case the step is to be skipped or repeated.
  bool overflowed(double gradient_norm);

  StateDict state_dict() const { return {{"scale", scale_}, {"good_steps", good_steps_}}; }

 private:
  bool enabled_;
  at::Tensor scale_;
  at::Tensor good_steps_;
};

}  // namespace tessera
