#pragma once

#include <torch/nn/module.h>

#include <tessera/dtensor/tensor/state.h>
#include <tessera/plans/extension.h>

// Distributed parameters, and the reduction of their gradients.
namespace tessera::detail {

/// Parameters whose gradients are reduced along `axes` together, as soon as all have arrived.
/// Whatever is left, of any parameter, is reduced in one go when backward ends.
struct Bucket {
  AxisMask axes = 0;
  std::vector<std::weak_ptr<struct ParameterSlot>> members;
  size_t arrived = 0;
};

class GradientSync;

/// What is known about a distributed parameter. Its gradient hooks keep it alive.
struct ParameterSlot {
  /// Undefined once the parameter is gone.
  at::Tensor tensor() const { return at::Tensor(parameter.lock()); }

  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> parameter;
  uint64_t identity = 0;
  /// Reduces the gradients of the parameter's world.
  std::weak_ptr<GradientSync> sync;
  /// Set once `fully_shard` or `replicate` has taken the parameter.
  std::shared_ptr<Bucket> bucket;
  bool is_queued = false;
  /// Whether the last backward pass created the gradient, so that no other tensor views it yet.
  bool has_new_gradient = false;
};

/// Null unless `distribute_parameter` has seen the tensor.
std::shared_ptr<ParameterSlot> slot_of(const at::Tensor& parameter);

/// Checks that ranks agree on `description` and on the plain parameters and buffers of `root`, and
/// that its distributed ones are on the grid of `mesh`. Changes nothing.
void check_module(const torch::nn::Module& root, const DeviceMesh& mesh, std::string_view operation,
                  const std::string& description);

/// Gives the parameter, and any gradient, a layout in place, on the world's device.
std::shared_ptr<ParameterSlot> distribute_parameter(const NamedParameter& parameter,
                                                    const DeviceMesh& mesh, const Layout& layout,
                                                    Marks marks = {});
void distribute_buffer(const at::Tensor& buffer, const DeviceMesh& mesh, const Layout& layout);

/// Names the modules under `root`, moves its buffers to the device, and replicates on `mesh` those
/// of its parameters that are not distributed yet.
void adopt_module(const torch::nn::Module& root, const DeviceMesh& mesh);

std::shared_ptr<GradientSync> gradient_sync_of(const World& world);
void install_gradient_hooks(const at::Tensor& parameter,
                            const std::shared_ptr<ParameterSlot>& slot);
/// Tells whether all ranks of a grid took part in the backward pass that has just ended. No
/// collective may be started on any other grid.
using IsInPass = std::function<bool(const Grid& grid)>;
using AfterBackward = std::function<void(const IsInPass& is_in_pass)>;
/// Has `callback` run at the end of each backward pass that reaches a parameter of this world.
void after_each_backward(const World& world, AfterBackward callback);
/// Reduces the gradients on `mesh` that NoGradientSync has put off, unless one still lives.
void finish_gradient_sync(const DeviceMesh& mesh);

}  // namespace tessera::detail
