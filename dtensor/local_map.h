#pragma once

#include <functional>

#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/runtime/support/tensors.h>

namespace tessera {

/// Runs `function` on this rank's parts of `inputs`, placed as `input_placements` says, and takes
/// its results for parts placed as `output_placements` says. The function sees plain tensors.
/// What it writes to one reaches the input when it returns. The results share no input's memory.
///
/// Gradients are right: on an axis where any result differs by rank, the gradient of a replicated
/// input is summed over the ranks, and so is that of a tensor which the function captures. Inputs
/// are replicated on the axes that `mesh` does not mention. Ranks exchange the shapes of their
/// results, which must be those of the placements. A result must require a gradient on all ranks or
/// on none, even where its part is empty.
Tensors local_map(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
                  const DeviceMesh& mesh, const std::vector<Placements>& input_placements,
                  const std::vector<Placements>& output_placements);

}  // namespace tessera
