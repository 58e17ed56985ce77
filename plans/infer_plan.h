#pragma once

#include <iosfwd>

#include <tessera/plans/module.h>
#include <tessera/plans/parallelize.h>

namespace tessera {

struct InferOptions {
  /// Shards the sequence between layers, where the model allows it. That saves activations, and
  /// splits each all-reduce in two. By default it is on for a `models::LanguageModel` alone.
  std::optional<bool> sequence_parallel;
};

struct PlanCost {
  /// The bytes of all parameters, and of those on the rank that holds the most.
  int64_t weight_bytes = 0;
  int64_t rank_weight_bytes = 0;
  /// The collectives at the plan's boundaries in one forward and backward pass on the example, and
  /// their bytes as a CollectiveRecorder counts them.
  int64_t collectives = 0;
  int64_t collective_bytes = 0;
};

/// An ordinary plan, which also knows its cost and its text.
struct InferredPlan : ParallelPlan {
  PlanCost cost;
  /// The plan as it was inferred, as C++ to paste and edit, with its cost in a comment.
  std::string source;
};

/// Prints `source`.
std::ostream& operator<<(std::ostream& stream, const InferredPlan& plan);

/// Finds a plan for tensor parallelism along `mesh`, which has one axis. `forward` must run the
/// module once, on example inputs.
///
/// That is a dry run. It reads no weights, so the module may be built under a DeferredInit, and it
/// leaves parameters, buffers and generators as they were. What is computed from a weight has a
/// shape and no values, so the module must neither branch on it nor keep it for a later call. The
/// plan follows from shapes alone, so all ranks get the same one without communicating.
InferredPlan infer_plan(torch::nn::Module& root, const std::function<void()>& forward,
                        const DeviceMesh& mesh, const InferOptions& options = {});

namespace detail {

/// Marks the kinds of module for which `infer_plan` shards the sequence unless it is told not to.
class HasLongSequences {
 public:
  virtual ~HasLongSequences() = default;
};

/// Calls `module.forward` with one argument for each of `inputs`, and says whether it takes those.
template <typename Impl, typename... Given>
bool forward_on_each(Impl& module, const Tensors& inputs, const Given&... given) {
  constexpr size_t kMostInputs = 8;
  if (sizeof...(Given) == inputs.size()) {
    if constexpr (sizeof...(Given) > 0 && requires { module.forward(given...); }) {
      module.forward(given...);
      return true;
    }
  } else if constexpr (sizeof...(Given) < kMostInputs) {
    return forward_on_each(module, inputs, given..., inputs[sizeof...(Given)]);
  }
  return false;
}

}  // namespace detail

/// The same for a module whose `forward` takes `inputs`, one argument for each or all in one list.
template <std::derived_from<torch::nn::Module> Impl>
InferredPlan infer_plan(Impl& module, Tensors inputs, const DeviceMesh& mesh,
                        const InferOptions& options = {}) {
  for (auto& input : inputs) {
    input = full_tensor(input);
  }
  const std::function<void()> forward = [&] {
    if constexpr (requires { static_cast<void>(&Impl::forward), module.forward(inputs); }) {
      module.forward(inputs);
    } else {
      TORCH_CHECK(detail::forward_on_each(module, inputs), "infer_plan: the forward of ",
                  module.name(), " does not take ", inputs.size(),
                  " tensors. Pass a function that calls it, in place of the inputs.");
    }
  };
  return infer_plan(static_cast<torch::nn::Module&>(module), forward, mesh, options);
}

}  // namespace tessera
