#pragma once

#include <tessera/models/llama.h>

namespace tessera::models {

/// A learnt mix of x³, x² and x, each scaled to a root mean square of 1 over all features.
class PolyNormImpl : public torch::nn::Module {
 public:
  PolyNormImpl();
  at::Tensor forward(const at::Tensor& input);

  at::Tensor weight;
  at::Tensor bias;
};
TESSERA_MODULE(PolyNorm);

/// Motif-2.6B's architecture: Llama with differential attention and PolyNorm.
/// Plans may call its head "lm_head" or "output".
Decoder motif(const MotifConfig& config);

}  // namespace tessera::models
