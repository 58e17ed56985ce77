
#include <tessera/models/families.h>
#include <tessera/models/family.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/values.h>

namespace tessera::models {
namespace {

constexpr const char* kMotifClass = "MotifForCausalLM";
constexpr std::array kLambdaNames{"lambda_q1", "lambda_k1", "lambda_q2", "lambda_k2"};

/// The first and the second head of each pair.
std::vector<at::Tensor> unpair(const at::Tensor& heads) {
  return heads.unflatten(2, {-1, 2}).unbind(3);
}

/// Heads come in pairs, and the second's attention is subtracted from the first's.
class DifferentialAttentionImpl final : public AttentionImpl, public DrawsOwnWeights {
 public:
  DifferentialAttentionImpl(const DecoderParts& parts, int64_t layer, double epsilon)
      : AttentionImpl(parts, layer),
        initial_lambda_(0.8 - 0.6 * std::exp(-0.3 * static_cast<double>(layer - 1))),
        subln_(register_module("subln", RMSNorm(2 * head_size_, epsilon))) {
    for (const char* name : kLambdaNames) {
      lambdas_.push_back(register_parameter(name, torch::empty({head_size_})));
    }
  }

  void draw_weights(const Draw& draw) const override {
    for (const char* name : kLambdaNames) {
      draw(name, 0.1);
    }
  }

  std::vector<int64_t> key_heads() const override {
    std::vector<int64_t> keys(heads_);
    for (int64_t head = 0; head < heads_; ++head) {
      keys[head] = 2 * (head / 2 * kv_heads_ / heads_) + head % 2;
    }
    return keys;
  }

 private:
  at::Tensor mix(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                 const AttentionMask& mask) override {
    const auto queries = unpair(query);
    const auto keys = unpair(key);
    const auto wide_values = value.unflatten(2, {-1, 2}).flatten(3);
    const auto signal = attend(queries[0], keys[0], wide_values, mask, dropout());
    const auto noise = attend(queries[1], keys[1], wide_values, mask, dropout());
    const auto lambda = (lambdas_[0] * lambdas_[1]).sum(at::kFloat).exp() -
                        (lambdas_[2] * lambdas_[3]).sum(at::kFloat).exp() + initial_lambda_;
    return subln_(signal - lambda * noise) * (1 - initial_lambda_);
  }

  at::Tensor head_maxima(const at::Tensor& query, const at::Tensor& key,
                         const AttentionMask& mask) const override {
    const auto queries = unpair(query);
    const auto keys = unpair(key);
    return at::stack({largest_logits(queries[0], keys[0], mask),
                      largest_logits(queries[1], keys[1], mask)},
                     1)
        .flatten();
  }

  double initial_lambda_;
  RMSNorm subln_;
  Tensors lambdas_;
};

class PolyNormMlpImpl final : public MlpImpl {
 public:
  explicit PolyNormMlpImpl(const DecoderParts& parts)
      : MlpImpl(parts), act_fn_(register_module("act_fn", PolyNorm())) {}

 private:
  at::Tensor combine(const at::Tensor& gate, const at::Tensor& up) override {
    return act_fn_(gate) * up;
  }

  PolyNorm act_fn_;
};

void motif_keys(MotifConfig& config, ConfigKeys& keys) {
  TESSERA_CHECK(!keys.has("num_noise_heads"),
                "num_noise_heads marks Motif's 12.7B architecture, which is not supported.");
  std::string activation = "poly_norm";
  keys.refuse_unless("hidden_act", activation);
  keys("hidden_act", activation);
  if (keys.is_reading()) {
    keys("use_bias", config.attention_bias);
    keys("use_bias", config.mlp_bias);
  }
  keys("attention_bias", config.attention_bias);
  keys("mlp_bias", config.mlp_bias);
  keys("attn_rms_norm_eps", config.attn_rms_norm_eps);
  rope_keys(config, keys);
  refuse_partial_rotation(config.rope);
}

DecoderParts motif_parts(const MotifConfig& config) {
  check_multiple("num_key_value_heads", config.kv_heads(), "a differential pair", 2);
  check_fraction("attn_rms_norm_eps", config.attn_rms_norm_eps);
  return {.shape = config,
          .make_attention =
              [epsilon = config.attn_rms_norm_eps](const DecoderParts& parts, int64_t layer) {
                return std::make_shared<DifferentialAttentionImpl>(parts, layer, epsilon);
              },
          .make_mlp = [](const DecoderParts& parts,
                         int64_t /*layer*/) { return std::make_shared<PolyNormMlpImpl>(parts); },
          .heads_together = 2,
          .head_alias = "output"};
}

}  // namespace

PolyNormImpl::PolyNormImpl()
    : weight(register_parameter("weight", torch::full({3}, 1.0 / 3))),
      bias(register_parameter("bias", torch::zeros({1}))) {}

at::Tensor PolyNormImpl::forward(const at::Tensor& input) {
  const auto wide = detail::widened(input);
  // Stacked, so that a sharded width costs one exchange of statistics and not three.
  const auto powers = at::stack({wide.pow(3), wide.square(), wide}, -2);
  const auto scales =
      (powers.square().mean(-1, /*keepdim=*/true) + 1e-6).rsqrt() * weight.unsqueeze(1);
  return ((powers * scales).sum(-2) + bias).to(input.scalar_type());
}

Decoder motif(const MotifConfig& config) {
  return Decoder(kMotifClass, config, motif_parts(config));
}

ParallelPlan motif_plan(const MotifConfig& config, int64_t degree, const PlanOptions& options) {
  return decoder_plan(motif_parts(config), degree, options);
}

DeviceMesh parallelize_motif(DecoderImpl& model, const World& world, const ParallelDims& dims,
                             const PlanOptions& options) {
  auto mesh = dims.build_mesh(world);
  parallelize(model, mesh, options);
  return mesh;
}

}  // namespace tessera::models

namespace tessera::detail {

KnownFamily motif_family() {
  using namespace models;
  return KnownFamily(decoder_family("Motif", kMotifClass, MotifConfig(), motif_keys, motif_parts));
}

}  // namespace tessera::detail
