#include <tessera/plans/module.h>

namespace tessera {
namespace {

class TiedLinearImpl final : public torch::nn::LinearImpl {
 public:
  explicit TiedLinearImpl(const at::Tensor& shared)
      : LinearImpl(torch::nn::LinearOptions(1, 1).bias(false)) {
    parameters_.clear();
    options.in_features(shared.size(1)).out_features(shared.size(0));
    weight = shared;
  }
};

}  // namespace

nn::Linear nn::tied_linear(const at::Tensor& weight) {
  return std::shared_ptr<torch::nn::LinearImpl>(std::make_shared<TiedLinearImpl>(weight));
}

}  // namespace tessera
