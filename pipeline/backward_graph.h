#pragma once

#include <unordered_set>

#include <torch/csrc/autograd/function.h>

#include <tessera/runtime/support/tensors.h>

namespace tessera::detail {

/// Decides what each node of an autograd graph does in the two halves of a split backward pass.
class BackwardGraph {
 public:
  /// A node that lies between the roots and the inputs, and so runs in the first half.
  struct Step {
    torch::autograd::Node* node;
    /// Its edges whose gradients are left for the second half.
    std::vector<size_t> deferred;
    /// Whether the node runs again in the second half, to compute just those gradients. Otherwise
    /// it computes them in the first, and they are kept.
    bool runs_twice;
  };

  /// The graph must outlive this object.
  BackwardGraph(const torch::autograd::edge_list& roots, const Tensors& inputs);

  bool leads_to_input(const torch::autograd::Edge& edge) const {
    return to_inputs_.contains(edge.function.get());
  }
  const std::vector<Step>& steps() const { return steps_; }

 private:
  using Nodes = std::unordered_set<const torch::autograd::Node*>;

  Nodes tied_to_second_half(const torch::autograd::edge_list& roots) const;
  bool is_better_added_at_once(const torch::autograd::Node& node,
                               const torch::autograd::Edge& edge) const;

  /// Each comes after all those that its edges lead to.
  std::vector<torch::autograd::Node*> nodes_;
  Nodes to_inputs_;
  std::vector<Step> steps_;
};

}  // namespace tessera::detail
