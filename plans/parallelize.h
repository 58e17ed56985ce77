#pragma once

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/plans/hooks.h>

namespace tessera {

namespace detail {

/// Boundaries that go with a weight, and not with a module. They are set around each product,
/// convolution or lookup that uses the weight, whatever holds or calls its module.
struct WeightBoundary {
  DeviceMesh mesh;
  /// Where a Partial result goes. By default it is replicated.
  std::optional<Placement> summed;
  /// Where a sharded result goes. By default it stays.
  std::optional<Placement> sharded;
};

}  // namespace detail

/// What a style wants done to one module. Nothing changes until the whole plan has been checked.
struct ModulePlan {
  /// Throws an error that names the style and the module.
  [[noreturn]] void reject(std::string_view reason) const;

  torch::nn::Module& module;
  /// The mesh to shard over. It has one axis.
  DeviceMesh mesh;
  std::string name;
  std::string style;

  /// Parameters that no style places are replicated. A buffer may be placed too.
  std::vector<std::pair<at::Tensor, Placement>> parameters;
  std::vector<ForwardHook> input_hooks;
  std::vector<ForwardHook> output_hooks;
  std::vector<ForwardWrapper> wrappers;

  /// For the library's own styles.
  std::vector<std::pair<at::Tensor, detail::WeightBoundary>> weight_boundaries;
  /// Whether the hooks do the work of those boundaries, wherever they run.
  bool hooks_set_boundaries = false;
};

/// One way to parallelize a module. Derive from it for a style of your own.
class ParallelStyle {
 public:
  virtual ~ParallelStyle() = default;
  /// The name and the options. Errors show it, and ranks compare it.
  virtual std::string describe() const = 0;
  virtual void apply(ModulePlan& plan) const = 0;
};

struct PlanEntry {
  /// `pattern` is a dotted module name, in each part of which "*" and "?" are wildcards.
  /// The empty pattern names the root.
  template <std::derived_from<ParallelStyle> Style>
  PlanEntry(std::string pattern, Style style)
      : pattern(std::move(pattern)), style(std::make_shared<Style>(std::move(style))) {}

  std::string pattern;
  std::shared_ptr<const ParallelStyle> style;
};

using ParallelPlan = std::vector<PlanEntry>;

/// Applies tensor parallelism along a mesh of one axis. Every rank must call it alike.
///
/// Parameters are sharded in place, so tied weights stay tied and optimizers built earlier stay
/// valid. When backward ends, each gradient is in its parameter's layout. A plan changes speed and
/// memory, never the result. A faulty one throws and leaves the module as it was.
void parallelize_module(torch::nn::Module& root, const DeviceMesh& mesh, const ParallelPlan& plan);

}  // namespace tessera
