#pragma once

#include <set>
#include <unordered_set>

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/edge.h>

#include <tessera/dtensor/device_mesh.h>
#include <tessera/runtime/support/weak_tensor_map.h>

namespace tessera::detail {

/// The trained tensors outside the model that segments or the loss use in one step, such as a
/// temperature that the loss function has captured. Each mesh has only its own part of their
/// gradients. They have no names, so meshes know them by where they are used and by their values.
class CapturedParameters {
 public:
  /// `is_known` is true of the leaves whose gradients are handled elsewhere.
  explicit CapturedParameters(std::function<bool(const at::Tensor&)> is_known)
      : is_known_(std::move(is_known)) {}
  /// If the step has failed, the gradients go back to what they were before it.
  ~CapturedParameters();
  CapturedParameters(const CapturedParameters&) = delete;
  CapturedParameters& operator=(const CapturedParameters&) = delete;

  /// The autograd nodes of a stage's earlier segments.
  struct Visited {
    std::unordered_set<const void*> nodes;
    /// These keep the nodes alive, or a new node could get the address of a dropped tensor's.
    std::vector<torch::autograd::Edge> roots;
  };
  /// Searches the graph of `output` for tensors that `segment` has captured. Call it before
  /// backward.
  void find(size_t segment, const at::Tensor& output, Visited& visited);

  bool is_empty() const;
  /// Whether a segment has used a result from before the step, such as the exp of a temperature.
  /// Each micro-batch then goes back through the graph of that result.
  bool has_earlier_graph() const { return has_earlier_graph_; }
  /// Sums each captured tensor's gradient over the meshes that use it. Every rank must call it.
  void sum_gradients(const DeviceMesh& mesh);

 private:
  struct Captured {
    /// Weak, so that a leaf that a segment has made for itself is gone when the step ends.
    WeakTensor tensor;
    at::Tensor earlier_gradient;
    std::set<size_t> segments;
  };

  std::function<bool(const at::Tensor&)> is_known_;
  std::vector<Captured> captured_;
  uint64_t first_node_ = at::sequence_number::peek();
  bool has_earlier_graph_ = false;
};

}  // namespace tessera::detail
