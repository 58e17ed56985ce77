#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <tessera/dtensor/tensor/version.h>
#include <tessera/pipeline/backward_graph.h>
#include <tessera/pipeline/split_backward.h>
#include <tessera/plans/recompute/second_use.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {
namespace {

namespace autograd = torch::autograd;

/// A shared_ptr in earlier releases of LibTorch, and an intrusive_ptr in later ones.
using NodePointer = decltype(autograd::Edge::function);

/// An autograd node of one input, which calls a function.
class CallingNode final : public autograd::Node {
 public:
  CallingNode(const autograd::InputMetadata& input, autograd::edge_list edges,
              std::function<Tensors(const at::Tensor&)> function)
      : Node(std::move(edges)), function_(std::move(function)) {
    input_metadata_.emplace_back(input);
  }

 private:
  Tensors apply(Tensors&& gradients) override { return function_(gradients[0]); }

  std::function<Tensors(const at::Tensor&)> function_;
};

template <typename Pointer = NodePointer, typename... Arguments>
autograd::Edge edge_to_new_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    return {std::make_shared<CallingNode>(std::forward<Arguments>(arguments)...), 0};
  } else {
    return {c10::make_intrusive<CallingNode>(std::forward<Arguments>(arguments)...), 0};
  }
}

/// Calls `function` with the node's incoming gradients, each time that the node has run.
void after_node(autograd::Node& node, std::function<void(const Tensors&)> function) {
  node.add_post_hook(std::make_unique<autograd::utils::LambdaPostHook>(
      [function = std::move(function)](const Tensors& results, const Tensors& gradients) {
        function(gradients);
        return results;
      }));
}

struct AnnouncesSecondRun final : autograd::FunctionPreHook {
  Tensors operator()(const Tensors& gradients) override {
    node_will_run_again = true;
    return gradients;
  }
};

}  // namespace

struct SplitBackward::Waiting {
  void keep(const at::Tensor& given) {
    gradient = given;
    version = given.defined() ? version_of(given) : 0;
  }

  /// In an ordinary pass it would have been used before anything else could write to it.
  at::Tensor take() {
    TESSERA_CHECK(!gradient.defined() || version_of(gradient) == version,
                  "Pipeline: the gradient for {} was changed in place between the two halves of "
                  "backward. A hook or a custom Function must not write to the gradient that it "
                  "is given.",
                  target.function->name());
    return std::exchange(gradient, {});
  }

  autograd::Edge target;
  /// If the target is a product that runs in both halves, its edges for the second.
  autograd::edge_list later_edges;
  at::Tensor gradient;
  uint64_t version = 0;
};

SplitBackward::SplitBackward(const Tensors& roots, const Tensors& seeds, const Tensors& inputs) {
  autograd::edge_list edges;
  std::ranges::transform(roots, std::back_inserter(edges), autograd::impl::gradient_edge);
  const BackwardGraph graph(edges, inputs);
  Tensors first_roots;
  Tensors first_seeds;
  for (size_t index = 0; index < roots.size(); ++index) {
    if (graph.leads_to_input(edges[index])) {
      first_roots.push_back(roots[index]);
      first_seeds.push_back(seeds[index]);
    } else {
      waiting_.push_back(std::make_shared<Waiting>(Waiting{.target = edges[index]}));
      waiting_.back()->keep(seeds[index].defined() ? seeds[index] : at::ones_like(roots[index]));
    }
  }
  for (const auto& [node, deferred, runs_twice] : graph.steps()) {
    if (runs_twice) {
      defer_operands(*node, deferred);
      continue;
    }
    for (const size_t edge : deferred) {
      defer_gradient(*node, edge);
    }
    // The graph is retained only for the products. Other nodes free what they have saved, as usual.
    after_node(*node, [spent = node](const Tensors& /*gradients*/) { spent->release_variables(); });
  }
  if (!first_roots.empty()) {
    const ScopedValue restored_on_error(node_will_run_again, false);
    autograd::backward(first_roots, first_seeds, /*retain_graph=*/true);
  }
  for (const auto& waiting : waiting_) {
    if (!waiting->later_edges.empty()) {
      // The hooks on the product's result have run, and the gradient that was kept includes them.
      auto& product = *waiting->target.function;
      product.tensor_pre_hooks().clear();
      product.retains_grad_hooks().clear();
      product.pre_hooks().clear();
      product.post_hooks().clear();
      product.next_edges() = std::exchange(waiting->later_edges, {});
    }
  }
}

/// Takes these operands' edges from the product, so that the first half skips their gradients.
void SplitBackward::defer_operands(autograd::Node& product, const std::vector<size_t>& operands) {
  const auto waiting = waiting_.emplace_back(std::make_shared<Waiting>(Waiting{
      .target = {product.getptr(), 0}, .later_edges = autograd::edge_list(product.num_outputs())}));
  for (const size_t operand : operands) {
    std::swap(waiting->later_edges[operand], product.next_edges()[operand]);
  }
  product.add_pre_hook(std::make_unique<AnnouncesSecondRun>());
  // Weak, since it owns the product.
  after_node(product, [weak = std::weak_ptr(waiting)](const Tensors& gradients) {
    node_will_run_again = false;
    if (const auto alive = weak.lock()) {
      alive->keep(gradients[0]);
    }
  });
}

/// Leads the edge to a node that only keeps the gradient.
void SplitBackward::defer_gradient(autograd::Node& node, size_t edge) {
  const auto target = node.next_edge(edge);
  const auto waiting = waiting_.emplace_back(std::make_shared<Waiting>(Waiting{.target = target}));
  node.next_edges()[edge] =
      edge_to_new_node(target.function->input_metadata(target.input_nr), autograd::edge_list(),
                       [waiting](const at::Tensor& gradient) {
                         waiting->keep(gradient);
                         return Tensors();
                       });
  // The node of a write to a view wraps that of the op, and asserts that their edges agree.
  if (const auto* write = dynamic_cast<autograd::CopySlices*>(&node);
      write != nullptr && edge > 0) {
    write->fn->next_edges()[edge] = node.next_edge(edge);
  }
}

void SplitBackward::finish(bool retains_graph) {
  const auto all = std::exchange(waiting_, {});
  if (all.empty()) {
    return;
  }
  autograd::edge_list targets;
  Tensors gradients;
  c10::Device device = at::kCPU;
  for (const auto& waiting : all) {
    targets.push_back(waiting->target);
    if (gradients.emplace_back(waiting->take()).defined() && device.is_cpu()) {
      device = gradients.back().device();
    }
  }
  // A node of ours hands them out, since autograd takes no undefined seed, and would keep the seeds
  // until the pass ends. An undefined gradient must still be passed on: the node that gets it may
  // communicate with ranks that have one.
  const auto start = at::empty({}, at::dtype(at::kFloat).device(device));
  const auto root =
      edge_to_new_node(autograd::InputMetadata(start), std::move(targets),
                       [&](const at::Tensor& /*start*/) { return std::exchange(gradients, {}); });
  autograd::Engine::get_default_engine().execute({root}, {start}, retains_graph,
                                                 /*create_graph=*/false, /*accumulate_grad=*/true);
}

}  // namespace tessera::detail
