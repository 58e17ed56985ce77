#pragma once

#include <functional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>
#include <torch/nn/modules/container/sequential.h>

#include <tessera/runtime/random.h>

namespace tessera {

/// A part of a model that takes one tensor from the part before it, and gives one to the next.
struct Segment {
  /// The dotted names of the modules or parameters that it uses. The first names the segment.
  /// What no segment names is kept on every stage.
  std::vector<std::string> modules;
  /// `inputs` is the micro-batch as the first segment got it, for lengths and masks.
  std::function<at::Tensor(const at::Tensor& activation, const at::Tensor& inputs)> forward;
};

/// A model's forward pass as segments, between which a pipeline may be split.
using Chain = std::vector<Segment>;

/// A segment for each of its modules.
Chain chain_of(const torch::nn::Sequential& model);

namespace detail {

/// Each segment has random values of its own, so they do not depend on where it runs. `key` is one
/// for a pass through the whole chain. `rows` must be given even if they are the whole batch.
class SegmentStream {
 public:
  SegmentStream(uint64_t key, size_t segment, BatchPart rows);

 private:
  RandomStream stream_;
};

}  // namespace detail
}  // namespace tessera
