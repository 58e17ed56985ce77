#pragma once

#include <memory>

#include <torch/csrc/autograd/edge.h>

#include <tessera/runtime/support/tensors.h>

namespace tessera::detail {

/// A backward pass in two halves. The first gives the gradients of a stage's inputs, which the
/// stage before is waiting for. The second gives those of the weights, and may run much later.
///
/// It works on the autograd graph, so it suits any module, and it computes nothing twice. A matrix
/// product or a convolution runs in both halves, each time for some of its operands. Every other
/// node runs in one half. That includes a custom Function, which may share work between its results
/// or communicate.
class SplitBackward {
 public:
  /// Runs the first half, which leaves a gradient in each leaf of `inputs` that the roots depend
  /// on. As for `torch::autograd::backward`, an undefined seed stands for 1.
  SplitBackward(const Tensors& roots, const Tensors& seeds, const Tensors& inputs);

  /// Runs the second half, as one pass of autograd, so that gradients are reduced in their usual
  /// buckets. Call it once.
  void finish(bool retains_graph);

 private:
  /// A gradient that the first half leaves for the second, and the node that it then goes to.
  struct Waiting;

  void defer_operands(torch::autograd::Node& product, const std::vector<size_t>& operands);
  void defer_gradient(torch::autograd::Node& node, size_t edge);

  std::vector<std::shared_ptr<Waiting>> waiting_;
};

}  // namespace tessera::detail
