#include <tessera/pipeline/chain.h>
#include <tessera/runtime/support/hash.h>

namespace tessera {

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
