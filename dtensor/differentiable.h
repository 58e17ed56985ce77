#pragma once

#include <tessera/dtensor/tensor/access.h>

// Changes of layout that autograd follows.
namespace tessera::detail {

using TensorFunction = std::function<at::Tensor(const at::Tensor&)>;

struct GradientOptions {
  /// The result is on the input's memory, so autograd must see a write to one in both.
  bool aliases = false;
  /// A missing gradient counts as zeros, since other ranks may have one and need this rank's part.
  /// Otherwise it stays missing, and an optimizer skips the parameters behind it.
  bool differs_by_rank = false;
};

/// `forward(input)`, whose gradient is `backward(gradient)`. `forward` runs below autograd and
/// returns a new tensor.
at::Tensor with_gradient(const at::Tensor& input, const TensorFunction& forward,
                         TensorFunction backward, const GradientOptions& options = {});

/// Moves `tensor` to `target`. In backward, the gradient is moved on the `pinned` axes to where
/// `tensor` was, even if the forward moved nothing. `operation` must outlive the graph.
at::Tensor relayout(const at::Tensor& tensor, const SpecPtr& target, AxisMask pinned,
                    std::string_view operation);

/// `relayout` on all axes, or `tensor` itself if it is distributed and has that layout already.
at::Tensor conform(const at::Tensor& tensor, const SpecPtr& target, std::string_view operation);

/// The shard of a distributed tensor. Its gradient is taken as a shard under `gradient`.
/// `gets_new_memory` promises that no two leaves can get that gradient's memory, which saves a
/// copy.
at::Tensor unwrap_shard(const at::Tensor& tensor, SpecPtr gradient, bool gets_new_memory = false);
/// The inverse, for a contiguous `spec`. Replicas along `averaged` share the gradient out, as the
/// parts of an average do.
at::Tensor wrap_shard(const at::Tensor& shard, const SpecPtr& spec, AxisMask averaged = 0);

/// Makes LibTorch's dispatcher ready for distributed tensors.
void install();
void install_interceptors();
void install_memory_readers();

}  // namespace tessera::detail
