#pragma once

#include <tessera/models/plans.h>

// The families whose configs a program can write in C++. The others are read from a config.json.
namespace tessera::models {

Decoder llama(const LlamaConfig& config);
ParallelPlan llama_plan(const LlamaConfig& config, int64_t degree, const PlanOptions& options = {});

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
ParallelPlan motif_plan(const MotifConfig& config, int64_t degree, const PlanOptions& options = {});
/// `parallelize` on a new mesh, which it returns.
DeviceMesh parallelize_motif(DecoderImpl& model, const World& world, const ParallelDims& dims,
                             const PlanOptions& options = {});

/// GPT-2. Between blocks, activations are rows [batch * length, width]. Its four Conv1D layers are
/// Linear here, so their weights are the transposes of Hugging Face's, and the rows of "c_attn" are
/// ordered as (query, key, value) x head x channel.
LanguageModel gpt2(const Gpt2Config& config);
ParallelPlan gpt2_plan(const Gpt2Config& config, const PlanOptions& options = {});

}  // namespace tessera::models
