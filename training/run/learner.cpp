#include <tessera/dtensor/cross_entropy.h>
#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/training/checkpoint.h>
#include <tessera/training/muon.h>
#include <tessera/training/qk_clip.h>
#include <tessera/training/run/learner.h>
#include <tessera/training/run/stages.h>

namespace tessera::detail {
namespace {

std::unique_ptr<optim::Optimizer> make_optimizer(const torch::nn::Module& model,
                                                 const TrainOptions& options) {
  const double decay = options.weight_decay;
  switch (options.optimizer) {
    case OptimizerKind::Adam:
      return std::make_unique<optim::Adam>(model, optim::AdamOptions{.weight_decay = decay});
    case OptimizerKind::Sgd:
      return std::make_unique<optim::SGD>(model, optim::SgdOptions{.weight_decay = decay});
    case OptimizerKind::Muon:
      return std::make_unique<optim::Muon>(model, optim::MuonOptions{.weight_decay = decay});
    default:
      return std::make_unique<optim::AdamW>(model, optim::AdamOptions{.weight_decay = decay});
  }
}

LossFunction weighted_loss(double weight) {
  return [weight](const at::Tensor& logits, const at::Tensor& targets) {
    return cross_entropy(logits, targets, {.reduction = at::Reduction::Sum}) * weight;
  };
}

}  // namespace

int64_t count_targets(const TokenBatch& batch) {
  return batch.targets.ge(0).sum().item<int64_t>();
}

Learner::Learner(const World& world, const TrainOptions& options)
    : pipelined(models::load(
          options.model, world, lay_out(options, models::read_config(options.model)), options.plan,
          {scheduler_of(options.stages), options.stages.recompute_output, options.dtype})),
      options_(options),
      optimizer_(make_optimizer(pipelined.pipeline.stage(), options)),
      scaler_(options.dtype == at::kHalf) {
  if (options.optimizer == OptimizerKind::Muon && options.qk_clip > 0) {
    clipped_ = pipelined.model->as<models::DecoderImpl>();
  }
  if (clipped_ != nullptr) {
    clipped_->tracks_qk_logits = true;
  }
}

Learner::Gradient Learner::differentiate(const TokenBatch& batch, int64_t step) {
  auto& pipeline = pipelined.pipeline;
  const auto targets = static_cast<double>(std::max<int64_t>(count_targets(batch), 1));
  Gradient result{};
  const auto scaler_state = scaler_.state_dict();
  auto before = scaler_state;
  for (auto& [name, tensor] : before) {
    tensor = tensor.clone();
  }
  do {
    const RandomStream stream("step", step);
    const double scale = scaler_.scale();
    optimizer_->zero_grad();
    const auto loss =
        pipeline.forward_backward(batch.inputs, batch.targets, weighted_loss(scale / targets));
    scaler_.unscale(pipeline.stage().parameters());
    const auto norm = clip_grad_norm(pipeline, options_.clip > 0 ? options_.clip : INFINITY);
    result = {loss.item<double>() / scale, norm.item<double>()};
  } while (std::isfinite(result.loss) && scaler_.overflowed(result.norm));
  // The steps before this one may yet be saved, and must not keep the scale that it has run down.
  if (!std::isfinite(result.loss) || !std::isfinite(result.norm)) {
    for (const auto& [name, tensor] : scaler_state) {
      tensor.copy_(before.at(name));
    }
  }
  return result;
}

void Learner::update(double learning_rate) {
  optimizer_->learning_rate = learning_rate;
  optimizer_->step();
  if (clipped_ != nullptr) {
    clip_logits();
  }
}

void Learner::clip_logits() {
  // Each pipeline has seen only its own rows of the batch.
  if (const auto& world = pipelined.pipeline.mesh().world(); options_.stages.tp.size() > 1) {
    const ScopedValue<std::string_view> op(Recording::op, "qk_clip");
    auto& blocks = clipped_->blocks;
    const auto own = at::full({std::ssize(blocks), std::ssize(blocks[0]->self_attn->key_heads())},
                              -INFINITY, at::dtype(at::kFloat).device(world.device()));
    const auto largest = at::empty_like(own);
    std::vector<int64_t> held;
    for (int64_t index = 0; index < std::ssize(blocks); ++index) {
      if (const auto& logits = blocks[index]->self_attn->qk_logits; logits.defined()) {
        own[index].copy_(full_tensor(logits));
        held.push_back(index);
      }
    }
    everyone_in(world).all_reduce({.axis = "world", .op = ReduceOp::Max}, {own}, {largest})();
    for (const int64_t index : held) {
      blocks[index]->self_attn->qk_logits = largest[index];
    }
  }
  optim::qk_clip(*clipped_, options_.qk_clip);
}

double Learner::total_loss(const TokenBatch& batch) {
  pipelined.model->eval();
  const auto total = pipelined.pipeline.evaluate(batch.inputs, batch.targets, weighted_loss(1));
  pipelined.model->train();
  return total.item<double>();
}

StateDict Learner::state() {
  auto all = with_prefix("model", state_dict(pipelined.pipeline.stage()));
  all.merge(with_prefix("optimizer", optimizer_->state_dict()));
  all.merge(with_prefix("loss_scaler", scaler_.state_dict()));
  return all;
}

}  // namespace tessera::detail
