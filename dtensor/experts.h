#pragma once

#include <functional>

#include <ATen/core/Tensor.h>

// The arithmetic of a mixture of experts, on plain or distributed tensors. `models::Mixture` is the
// layer that is made of it.
namespace tessera {

/// Gated MLPs, stacked along the first dim.
struct StackedExperts {
  /// [experts, 2 * inner, width], with the gate's rows first.
  at::Tensor gate_up;
  /// [experts, width, inner].
  at::Tensor down;
  /// An elementwise function of the gate. Null is SiLU.
  std::function<at::Tensor(const at::Tensor&)> activation;
};

/// For each of `tokens` [..., width], the sum of its chosen experts' outputs, each times its
/// weight. `choices` and `weights` are [..., k]. No token is dropped. Where the experts are
/// sharded, ranks exchange counts once, and each routed token goes to its expert and back in two
/// all-to-alls. It can be differentiated once.
at::Tensor mix_experts(const at::Tensor& tokens, const at::Tensor& choices,
                       const at::Tensor& weights, const StackedExperts& experts);

/// The balancing loss of each sequence, [batch]: the number of experts, times the sum over them of
/// the share of the tokens that chose one and its mean probability. An even spread gives k.
/// `probabilities` is [batch, length, experts], and `choices` [batch, length, k]. Tokens at which
/// `counted` [batch, length] is zero are left out.
at::Tensor balancing_losses(const at::Tensor& probabilities, const at::Tensor& choices,
                            const at::Tensor& counted = {});

}  // namespace tessera
