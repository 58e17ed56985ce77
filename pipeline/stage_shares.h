#pragma once

#include <torch/nn/module.h>

#include <tessera/runtime/support/tensors.h>
#include <tessera/runtime/world.h>

// A sum over all of a pipelined model's gradients, such as their norm, spans the stages. These
// records let code that is given only the parameters, such as `clip_grad_norm`, compute that sum.
namespace tessera::detail {

struct StageShare {
  World world;
  /// Whether this rank adds the parameter to the sum. Several meshes may hold it.
  bool is_counted;
  /// False for a captured tensor, which only the ranks that use it know of.
  bool is_in_model = true;
  std::string name;
  /// All the parameters of this rank's mesh.
  std::weak_ptr<const torch::nn::Module> stage;
};

void set_stage_share(const at::Tensor& parameter, StageShare share);
std::optional<StageShare> stage_share_of(const at::Tensor& parameter);

/// While the result lives, an empty list of parameters is taken for a stage that has none.
[[nodiscard]] std::shared_ptr<World> expect_empty_stage(const World& world);
/// The world over which a sum of these parameters runs, if they are those of several meshes.
std::optional<World> world_of_stages(const Tensors& parameters);

}  // namespace tessera::detail
