#include <algorithm>
#include <array>
#include <ranges>

#include <torch/csrc/autograd/variable.h>

#include <tessera/pipeline/backward_graph.h>

namespace tessera::detail {
namespace {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;

/// These nodes compute each operand's gradient apart, and skip an operand whose edge is missing.
constexpr std::array<std::string_view, 5> kProductNodes{
    "MmBackward0", "AddmmBackward0", "BmmBackward0", "BaddbmmBackward0", "ConvolutionBackward0"};

/// Such hooks, like those of `local_map`, expect to see all of the node's results, once.
bool has_node_hooks(const Node& node) {
  return !node.pre_hooks().empty() || !node.post_hooks().empty();
}

bool can_run_twice(const Node& node) {
  return !has_node_hooks(node) && std::ranges::count(kProductNodes, node.name()) > 0;
}

/// It does not recurse, since an unrolled loop can make a graph deeper than the stack.
std::vector<Node*> nodes_from_the_leaves_up(const edge_list& roots) {
  std::vector<Node*> nodes;
  std::unordered_set<const Node*> seen{nullptr};
  // The nodes that are being searched, each with the index of its next edge.
  std::vector<std::pair<Node*, size_t>> path;
  const auto enter = [&](const Edge& edge) {
    if (seen.insert(edge.function.get()).second) {
      path.emplace_back(edge.function.get(), 0);
    }
  };
  for (const auto& root : roots) {
    for (enter(root); !path.empty();) {
      if (auto& [node, next] = path.back(); next < node->num_outputs()) {
        enter(node->next_edge(next++));
      } else {
        nodes.push_back(node);
        path.pop_back();
      }
    }
  }
  return nodes;
}

bool has_edge_into(const Node& node, const std::unordered_set<const Node*>& nodes) {
  return std::ranges::any_of(node.next_edges(),
                             [&](const Edge& edge) { return nodes.contains(edge.function.get()); });
}

}  // namespace

BackwardGraph::BackwardGraph(const edge_list& roots, const Tensors& inputs)
    : nodes_(nodes_from_the_leaves_up(roots)) {
  for (const auto& input : inputs) {
    if (input.defined() && input.requires_grad()) {
      if (const auto leaf = torch::autograd::impl::try_get_grad_accumulator(input)) {
        to_inputs_.insert(leaf.get());
      }
    }
  }
  for (auto* node : nodes_) {
    if (has_edge_into(*node, to_inputs_)) {
      to_inputs_.insert(node);
      steps_.push_back({node, {}, false});
    }
  }
  const auto tied = tied_to_second_half(roots);
  for (auto& [node, deferred, runs_twice] : steps_) {
    for (size_t index = 0; index < node->num_outputs(); ++index) {
      if (const auto& edge = node->next_edge(index);
          edge.is_valid() && !leads_to_input(edge) &&
          (tied.contains(edge.function.get()) || !is_better_added_at_once(*node, edge))) {
        deferred.push_back(index);
      }
    }
    runs_twice = !deferred.empty() && can_run_twice(*node);
  }
}

/// A custom Function, or a product that cannot be split, makes a weight's gradient in the first
/// half. Keeping it would save no work, and would take a weight's memory for each micro-batch that
/// waits. Vectors, such as a norm's, are small, so they wait and share their bucket's collective.
bool BackwardGraph::is_better_added_at_once(const Node& node, const Edge& edge) const {
  return edge.is_valid() && !leads_to_input(edge) &&
         edge.function->input_metadata(edge.input_nr).shape_as_dim_vector().size() > 1 &&
         (has_node_hooks(node) || node.name().starts_with("torch::autograd::CppNode<"));
}

/// The nodes that the second half runs, and those that lead to one. A gradient that reaches them
/// has to wait, or they would run in both halves. Leaves do not count, since they only add.
BackwardGraph::Nodes BackwardGraph::tied_to_second_half(const edge_list& roots) const {
  Nodes tied;
  const auto add = [&](const Edge& edge) {
    if (edge.is_valid() && !leads_to_input(edge) && edge.function->num_outputs() > 0) {
      tied.insert(edge.function.get());
    }
  };
  std::ranges::for_each(roots, add);
  for (const auto* node : std::views::reverse(nodes_)) {
    for (const auto& edge : node->next_edges()) {
      if (to_inputs_.contains(node) ? !is_better_added_at_once(*node, edge) : tied.contains(node)) {
        add(edge);
      }
    }
  }
  for (const auto* node : nodes_) {
    if (!to_inputs_.contains(node) && has_edge_into(*node, tied)) {
      tied.insert(node);
    }
  }
  return tied;
}

}  // namespace tessera::detail
