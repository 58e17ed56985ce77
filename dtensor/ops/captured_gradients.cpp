#include <unordered_set>

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <tessera/dtensor/dispatch/local_code.h>
#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/ops/captured_gradients.h>
#include <tessera/dtensor/tensor/agreement.h>

namespace tessera::detail {
namespace {

using torch::autograd::Node;
using torch::autograd::variable_list;

/// Calls `visit` once on each node that `roots` lead to, and goes on past those that it accepts.
void walk(std::vector<Node*> roots, c10::function_ref<bool(Node&)> visit) {
  std::unordered_set<const Node*> seen{nullptr};
  while (!roots.empty()) {
    auto* node = roots.back();
    roots.pop_back();
    if (seen.insert(node).second && visit(*node)) {
      for (const auto& edge : node->next_edges()) {
        roots.push_back(edge.function.get());
      }
    }
  }
}

/// The axes along which the tensor behind `start` differs by rank, because it was computed from
/// local shards. Its gradient is each rank's own along those axes, and must not be summed.
AxisMask axes_of_parts_behind(Node& start, const DeviceMesh& mesh) {
  AxisMask axes = 0;
  walk({&start}, [&](Node& node) {
    if (const auto own = axes_of_part(node)) {
      axes |= *own;
      return false;
    }
    if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(&node);
        leaf != nullptr && &node == &start && state_of(leaf->variable) == nullptr) {
      claim_plain(mesh, leaf->variable);
    }
    return !makes_distributed_tensor(node);
  });
  return axes;
}

void sum_on_edge(Node& node, size_t edge, const DeviceMesh& mesh, AxisMask axes) {
  node.add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
      [=](variable_list gradients, const variable_list& /*incoming*/) {
        if (auto& part = gradients[edge]; part.defined() && state_of(part) == nullptr) {
          auto layout = replicated_layout(mesh, part.sizes());
          for (size_t axis = 0; axis < layout.axes.size(); ++axis) {
            layout.axes[axis] = has_axis(axes, axis) ? AxisState::partial() : AxisState{};
          }
          part = full_tensor(wrap_shard(part, make_spec(mesh, std::move(layout))));
        }
        return gradients;
      }));
}

}  // namespace

LocalGraph::LocalGraph(DeviceMesh mesh, AxisMask axes)
    : mesh_(std::move(mesh)), axes_(axes), first_node_(at::sequence_number::peek()) {}

int64_t LocalGraph::sum_captured_gradients(const Tensors& results,
                                           const std::vector<Loan>& inputs) const {
  std::vector<Node*> roots;
  for (const auto& result : results) {
    roots.push_back(result.grad_fn().get());
  }
  // An in-place op on a part is in the history of the tensor that the part is a view of.
  for (const auto& input : inputs) {
    roots.push_back(input.moved.grad_fn().get());
  }
  const uint64_t end = at::sequence_number::peek();
  const auto is_inside = [&](Node& node) {
    return node.sequence_nr() >= first_node_ && node.sequence_nr() < end && !axes_of_part(node);
  };
  const auto is_input = [&](const Node* node) {
    return std::ranges::count(inputs, node, &Loan::history) > 0;
  };
  int64_t sums = 0;
  walk(std::move(roots), [&](Node& node) {
    if (!is_inside(node)) {
      return false;
    }
    mark_as_local_code(node);
    for (size_t edge = 0; edge < node.next_edges().size(); ++edge) {
      if (auto* next = node.next_edges()[edge].function.get();
          next != nullptr && !is_inside(*next) && !is_input(next)) {
        if (const AxisMask axes = axes_ & ~axes_of_parts_behind(*next, mesh_); axes != 0) {
          sum_on_edge(node, edge, mesh_, axes);
          ++sums;
        }
      }
    }
    return true;
  });
  return sums;
}

}  // namespace tessera::detail
