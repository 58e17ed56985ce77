#pragma once

#include <tessera/dtensor/tensor/access.h>

// Changes of layout that autograd follows.
namespace tessera::detail {

using TensorFunction = std::function<at::Tensor(const at::Tensor&)>;

struct GradientOptions {
  /// The result is on the input's memory, so autograd must see a write to one in both.
  bool aliases = false;
  /// `backward` is also given a missing gradient, which otherwise stays missing.
  bool takes_missing = false;
  /// Set if the result is a rank's part of the input. See `axes_of_part`.
  std::optional<AxisMask> part_axes;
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

struct UnwrapOptions {
  /// Promises that no two leaves can get the gradient's memory, which saves a copy.
  bool gets_new_memory = false;
  /// The user's code gets the shard. Its backward may give a gradient on some ranks only, so the
  /// ranks ask each other whether any has one.
  bool is_given_to_program = false;
  /// The user's code computes on the result as a plain tensor, so ranks check, by a claim, that a
  /// replicated gradient really is equal.
  bool claims_gradient = false;
};

/// The shard of a distributed tensor. Its gradient is taken as a shard under `gradient`.
at::Tensor unwrap_shard(const at::Tensor& tensor, SpecPtr gradient,
                        const UnwrapOptions& options = {});
/// The inverse of `unwrap_shard`, for a contiguous `spec`. Along the `averaged` axes, each of n
/// replicas gets 1 / n of the gradient.
at::Tensor wrap_shard(const at::Tensor& shard, const SpecPtr& spec, AxisMask averaged = 0);

/// For a node that `unwrap_shard` has made: the axes along which its part or its gradient may
/// differ by rank.
std::optional<AxisMask> axes_of_part(torch::autograd::Node& node);
/// Whether `relayout` or `wrap_shard` has made the node.
bool makes_distributed_tensor(torch::autograd::Node& node);

}  // namespace tessera::detail
