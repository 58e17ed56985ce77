#include <tessera/pipeline/chain.h>
#include <tessera/pipeline/micro_batch.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/hash.h>

namespace tessera {
namespace {

/// The Activations of the one-tensor segment that is running. If that segment wraps another, the
/// inner one gets the fields, the loss and the other tensors from here, since the wrapper's
/// signature cannot pass them on.
thread_local Activations* activations_of_wrapper = nullptr;

const at::Tensor& first_tensor(const Activations& activations) {
  TESSERA_CHECK(!activations.tensors.empty(),
                "Segment: a function of one tensor has none to work on. Give the batch a field "
                "\"inputs\", or let the segment take `Activations&`.");
  return activations.tensors[0];
}

}  // namespace

void SegmentFunction::operator()(Activations& activations) const {
  if (of_activations_) {
    const detail::ScopedValue<Activations*> unwrapped(activations_of_wrapper, nullptr);
    of_activations_(activations);
    return;
  }
  const detail::ScopedValue<Activations*> wrapper(activations_of_wrapper, &activations);
  const auto activation = first_tensor(activations);
  auto result = of_one_tensor_(activation, activations.optional_field("inputs"));
  activations.tensors[0] = std::move(result);
}

at::Tensor SegmentFunction::operator()(const at::Tensor& activation,
                                       const at::Tensor& inputs) const {
  if (!of_activations_) {
    return of_one_tensor_(activation, inputs);
  }
  auto* const wrapper = activations_of_wrapper;
  auto activations = wrapper != nullptr ? *wrapper : Activations(Batch{{"inputs", inputs}});
  activations.inputs_ = inputs;
  activations.tensors.resize(std::max<size_t>(activations.tensors.size(), 1));
  activations.tensors[0] = activation;
  (*this)(activations);
  auto result = first_tensor(activations);
  if (wrapper != nullptr) {
    wrapper->tensors = std::move(activations.tensors);
  } else {
    TESSERA_CHECK(activations.tensors.size() == 1 && activations.micro_batch_->losses.empty(),
                  "Segment: it gives several tensors or adds to the loss, which a call with one "
                  "tensor would drop. Call it with `Activations`.");
  }
  return result;
}

Chain chain_of(const torch::nn::Sequential& model) {
  const auto names = model->named_children().keys();
  Chain chain;
  for (auto layer : *model) {
    chain.push_back({{names[chain.size()]},
                     [layer](const at::Tensor& activation, const at::Tensor& /*inputs*/) mutable {
                       return layer.forward(activation);
                     }});
  }
  return chain;
}

detail::SegmentStream::SegmentStream(uint64_t key, size_t segment, BatchPart rows)
    : stream_("segment", mix(key, segment), rows) {
  random_state().always_has_part = true;
}

}  // namespace tessera
