#pragma once

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/plans/hooks.h>

namespace tessera {

/// What a style wants done to one module. Nothing changes until the whole plan has been checked.
struct ModulePlan {
  /// Throws an error that names the style and the module.
  [[noreturn]] void reject(std::string_view reason) const;

  torch::nn::Module& module;
  /// The mesh to shard over. It has one axis.
  DeviceMesh mesh;
  std::string name;
  std::string style;

  /// Parameters that no style places are replicated.
  std::vector<std::pair<at::Tensor, Placement>> parameters;
  std::vector<ForwardHook> input_hooks;
  std::vector<ForwardHook> output_hooks;
  std::vector<ForwardWrapper> wrappers;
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
