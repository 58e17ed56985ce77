#pragma once

#include <ATen/core/Tensor.h>

#include <tessera/dtensor/device_mesh.h>
#include <tessera/dtensor/placement.h>

namespace tessera {

struct FromLocalOptions {
  /// The global shape. Without it, ranks exchange their sizes and add them up.
  std::optional<std::vector<int64_t>> shape;
  /// Whether ranks check that their sizes fit the placements and that replicas are equal.
  /// With a shape and no check, nothing is communicated.
  bool check = true;
};

/// A typed handle on a distributed tensor.
///
/// A distributed tensor is an at::Tensor of the global shape, so every op, module and optimizer
/// works on it, and gives what it gives in one process. Results are distributed too. A plain tensor
/// among the operands counts as replicated. Every rank of the mesh must run the same ops.
/// A 0-dim tensor is always replicated, so `item()` on one never communicates.
class DistributedTensor : public at::Tensor {
 public:
  /// Throws if `tensor` is plain.
  explicit DistributedTensor(at::Tensor tensor);

  /// Makes a distributed tensor from each rank's shard, `local`. The result is a view of `local` if
  /// that is contiguous. Differentiable.
  static DistributedTensor from_local(const at::Tensor& local, const DeviceMesh& mesh,
                                      const Placements& placements,
                                      const FromLocalOptions& options = {});

  DeviceMesh mesh() const;
  /// One for each axis of `mesh()`. An axis of one rank always reads as Replicate.
  Placements placements() const;

  /// This rank's shard, as a plain tensor that is a view of this one. Differentiable: its gradient
  /// is taken to have this tensor's placements. On an axis where ranks use a replicated value
  /// differently, pass `Partial()` in `grad_placements`, so that their gradients are summed.
  at::Tensor to_local(const std::optional<Placements>& grad_placements = std::nullopt) const;
  /// The whole value, as a plain tensor of its own on every rank. Differentiable.
  at::Tensor full_tensor() const;
  /// A contiguous copy with these placements. Differentiable.
  DistributedTensor redistribute(const Placements& placements) const;
  /// The same on any other mesh of the world. Every rank of either mesh must call it. A rank that
  /// is outside this tensor's mesh can get a handle to call it on from `tessera::empty`.
  DistributedTensor redistribute(const DeviceMesh& mesh, const Placements& placements) const;

  /// The shape, dtype and layout, in one line.
  std::string describe() const;
  /// Which ranks hold what, as text.
  std::string picture() const;
};

/// Prints `describe()` and this rank's part. It never communicates.
std::ostream& operator<<(std::ostream& stream, const DistributedTensor& tensor);

bool is_distributed_tensor(const at::Tensor& tensor);

/// `DistributedTensor::full_tensor`, except that a plain tensor is returned as it is.
at::Tensor full_tensor(const at::Tensor& tensor);

/// Places a tensor that every rank has whole, and checks that they have the same. Differentiable.
DistributedTensor distribute_tensor(const at::Tensor& tensor, const DeviceMesh& mesh,
                                    const Placements& placements);

/// Splits a step's whole batch by rows over all axes of `mesh`, and moves this rank's rows to the
/// world's device. Every rank must pass the same batch, which their next collective checks.
/// `dim` is the one that counts the rows: 1 for the [length, batch, width] of a stock Transformer.
DistributedTensor shard_batch(const at::Tensor& batch, const DeviceMesh& mesh, int64_t dim = 0);

}  // namespace tessera
