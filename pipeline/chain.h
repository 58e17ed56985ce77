#pragma once

#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include <ATen/core/Tensor.h>
#include <torch/nn/modules/container/sequential.h>

#include <tessera/pipeline/activations.h>
#include <tessera/runtime/random.h>

namespace tessera {

/// What a segment computes, in either of two forms:
///
///     [](Activations& activations) { ... }
///     [](const at::Tensor& activation, const at::Tensor& inputs) { return ...; }
///
/// The first changes `activations.tensors` into those for the next segment. The second replaces the
/// first tensor and lets any others pass. Its `inputs` is the micro-batch's field of that name.
/// Either form can be called in either way, so a segment may wrap any other.
class SegmentFunction {
  template <typename Function>
  static constexpr bool kTakesOneTensor =
      std::is_invocable_r_v<at::Tensor, Function&, const at::Tensor&, const at::Tensor&>;

 public:
  SegmentFunction(std::nullptr_t = nullptr) {}  // NOLINT(google-explicit-constructor)

  template <typename Function>
    requires(!std::is_same_v<Function, SegmentFunction> &&
             (kTakesOneTensor<Function> || std::is_invocable_v<Function&, Activations&>))
  SegmentFunction(Function function) {  // NOLINT(google-explicit-constructor)
    if constexpr (kTakesOneTensor<Function>) {
      of_one_tensor_ = std::move(function);
    } else {
      static_assert(std::is_void_v<std::invoke_result_t<Function&, Activations&>> &&
                        !std::is_invocable_v<Function&, Activations>,
                    "A segment takes `Activations&`, changes its tensors, and returns nothing.");
      of_activations_ = std::move(function);
    }
  }

  void operator()(Activations& activations) const;
  at::Tensor operator()(const at::Tensor& activation, const at::Tensor& inputs) const;

  explicit operator bool() const { return of_one_tensor_ || of_activations_; }
  bool operator==(std::nullptr_t) const { return !*this; }

 private:
  std::function<at::Tensor(const at::Tensor&, const at::Tensor&)> of_one_tensor_;
  std::function<void(Activations&)> of_activations_;
};

/// A part of a model that takes tensors from the part before it, and gives tensors to the next.
struct Segment {
  /// The dotted names of the modules or parameters that it uses. The first names the segment.
  /// What no segment names is kept on every stage.
  std::vector<std::string> modules;
  SegmentFunction forward;
};

/// A model's forward pass as segments, between which a pipeline may be split.
using Chain = std::vector<Segment>;

/// A segment for each of its modules.
Chain chain_of(const torch::nn::Sequential& model);

namespace detail {

/// Gives a segment a random stream of its own, so that its values do not depend on where it runs.
/// All segments of one pass share `key`. `rows` must be given even if they are the whole batch.
class SegmentStream {
 public:
  SegmentStream(uint64_t key, size_t segment, BatchPart rows);

 private:
  RandomStream stream_;
};

}  // namespace detail
}  // namespace tessera
