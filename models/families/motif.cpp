
#include <tessera/models/attention.h>
#include <tessera/models/motif.h>
#include <tessera/plans/extension.h>
#include <tessera/runtime/support/values.h>

namespace tessera::models {
namespace {

/// The first and the second head of each pair.
std::vector<at::Tensor> unpair(const at::Tensor& heads) {
  return heads.unflatten(2, {-1, 2}).unbind(3);
}

/// Heads come in pairs, and the second's attention is subtracted from the first's.
class DifferentialAttentionImpl final : public AttentionImpl {
 public:
  DifferentialAttentionImpl(const MotifConfig& config, int64_t layer)
      : AttentionImpl(config),
        initial_lambda_(0.8 - 0.6 * std::exp(-0.3 * static_cast<double>(layer - 1))),
        subln_(register_module("subln", RMSNorm(2 * head_size_, config.attn_rms_norm_eps))) {
    for (const char* name : {"lambda_q1", "lambda_k1", "lambda_q2", "lambda_k2"}) {
      lambdas_.push_back(register_parameter(name, torch::empty({head_size_})));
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
                 const at::Tensor& mask) override {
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
                         const at::Tensor& mask) const override {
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
  explicit PolyNormMlpImpl(const MotifConfig& config)
      : MlpImpl(config), act_fn_(register_module("act_fn", PolyNorm())) {}

 private:
  at::Tensor combine(const at::Tensor& gate, const at::Tensor& up) override {
    return act_fn_(gate) * up;
  }

  PolyNorm act_fn_;
};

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
  Decoder model("MotifForCausalLM", config, config, [&](int64_t index) {
    std::shared_ptr<AttentionImpl> attention =
        std::make_shared<DifferentialAttentionImpl>(config, index);
    std::shared_ptr<MlpImpl> mlp = std::make_shared<PolyNormMlpImpl>(config);
    return DecoderLayer(config, std::move(attention), std::move(mlp));
  });
  detail::add_plan_alias(*model->named_children()["lm_head"], "output");
  return model;
}

}  // namespace tessera::models
