#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/models/exported/language_model.h>
#include <tessera/plans/extension.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/comm/world_state.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/name_pattern.h>
#include <tessera/training/checkpoint.h>
#include <tessera/training/muon.h>
#include <tessera/training/optim/clipping.h>
#include <tessera/training/qk_clip.h>
#include <tessera/training/run/learner.h>
#include <tessera/training/run/stages.h>

namespace tessera::detail {
namespace {

std::unique_ptr<optim::Optimizer> make_optimizer(const torch::nn::Module& model,
                                                 const TrainOptions& options) {
  const double decay = options.weight_decay;
  const optim::AdamOptions adam{
      .beta1 = options.beta1, .beta2 = options.beta2, .eps = options.eps, .weight_decay = decay};
  switch (options.optimizer) {
    case OptimizerKind::Adam:
      return std::make_unique<optim::Adam>(model, adam);
    case OptimizerKind::Sgd:
      return std::make_unique<optim::SGD>(model, optim::SgdOptions{.weight_decay = decay});
    case OptimizerKind::Muon:
      return std::make_unique<optim::Muon>(
          model,
          optim::MuonOptions{
              .weight_decay = decay, .beta1 = adam.beta1, .beta2 = adam.beta2, .eps = adam.eps});
    default:
      return std::make_unique<optim::AdamW>(model, adam);
  }
}

auto weighted_loss(double weight) {
  return [weight](const Tensors& outputs, const Batch& /*rows*/) { return outputs.at(0) * weight; };
}

double balancing_weight(const TrainOptions& options, const models::ModelConfig& config) {
  const auto& routing = config.outline().routing;
  const bool is_asked_for = routing.output_router_logits || !has_weights(options.model);
  return options.router_loss.value_or(is_asked_for ? routing.router_aux_loss_coef : 0);
}

Batch fields_of(const TokenBatch& batch) {
  Batch fields{{"inputs", batch.inputs}, {"targets", batch.targets}};
  if (batch.documents.defined()) {
    fields["documents"] = batch.documents;
  }
  return fields;
}

bool is_trained(const at::Tensor& parameter) {
  return parameter.requires_grad();
}

}  // namespace

int64_t count_targets(const TokenBatch& batch) {
  return batch.targets.ge(0).sum().item<int64_t>();
}

models::PipelinedModel load_model(const World& world, const TrainOptions& options) {
  auto tuning = options.tuning;
  tuning.keeps_frozen_bf16 = options.dtype == at::kBFloat16;
  return models::load(
      options.model, world, lay_out(options, models::read_config(options.model)), options.plan,
      {scheduler_of(options.stages), options.stages.recompute_output, options.dtype}, tuning);
}

Learner::Learner(const World& world, const TrainOptions& options)
    : pipelined(load_model(world, options)),
      options_(options),
      optimizer_(make_optimizer(pipelined.pipeline.stage(), options)),
      scaler_(options.dtype == at::kHalf),
      balancing_weight_(balancing_weight(options, pipelined.model->config())) {
  if (const auto& outline = pipelined.model->config().outline(); outline.mixtures > 0) {
    routing_totals_ = at::empty({outline.blocks, outline.routing.num_local_experts + 1},
                                at::dtype(at::kDouble).device(world.device()));
  }
  const auto parameters = pipelined.model->named_parameters();
  TESSERA_CHECK(std::ranges::any_of(parameters.values(), is_trained),
                "--freeze leaves no parameter to train.");
  for (const auto& pattern : options.no_decay) {
    TESSERA_CHECK(
        std::ranges::any_of(parameters.keys(),
                            [&](const auto& name) { return matches_within(pattern, name); }),
        "--no-decay: \"{}\" matches no parameter.", pattern);
  }
  optimizer_->add_group({.patterns = options.no_decay, .weight_decay = 0});
  // Muon works on whole matrices.
  if (options.optimizer != OptimizerKind::Muon) {
    share_updates(pipelined.pipeline.stage());
  }
  // FSDP casts a unit as it packs it for the gather, so there a copy would only take memory.
  if (world.device().is_cuda() && options.dtype != at::kFloat &&
      options.dims.dp_shard * options.dims.cp == 1) {
    weight_copies_.emplace(options.dtype);
  }
  // QK-clip writes to weights, and a checkpoint would lose its writes to frozen ones.
  if (options.optimizer == OptimizerKind::Muon && options.qk_clip > 0 &&
      std::ranges::all_of(parameters.values(), is_trained)) {
    clipped_ = pipelined.model->as<models::DecoderImpl>();
  }
  if (clipped_ != nullptr) {
    clipped_->tracks_qk_logits = true;
  }
}

Learner::Gradient Learner::differentiate(const TokenBatch& batch, int64_t step) {
  auto& pipeline = pipelined.pipeline;
  const auto targets = static_cast<double>(std::max<int64_t>(count_targets(batch), 1));
  auto fields = fields_of(batch);
  if (balancing_weight_ != 0 && batch.documents.defined()) {
    // The padding at the end of a packed row is in no document, and has no target.
    fields["counted"] = batch.documents.ne(0) | batch.targets.ge(0);
  }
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
    const auto lent =
        weight_copies_ ? weight_copies_->lend(pipeline.stage().parameters()) : nullptr;
    const ScopedValue request(
        pipelined.model->loss_request,
        std::optional(models::LossRequest{balancing_weight_ * scale, routing_totals_.defined()
                                                                         ? routing_totals_.zero_()
                                                                         : routing_totals_}));
    const auto loss = pipeline.forward_backward(fields, weighted_loss(scale / targets));
    scaler_.unscale(pipeline.stage().parameters());
    const auto [norm, factor] =
        measure_clipping(pipeline, options_.clip > 0 ? options_.clip : INFINITY);
    clipping_factor_ = factor;
    result = {loss.item<double>() / scale, norm.item<double>()};
  } while (std::isfinite(result.loss) && scaler_.overflowed(result.norm));
  // This step has failed, so the loss scale that its retries lowered is restored: the last good
  // step may still be saved.
  if (!std::isfinite(result.loss) || !std::isfinite(result.norm)) {
    for (const auto& [name, tensor] : scaler_state) {
      tensor.copy_(before.at(name));
    }
  }
  return result;
}

std::optional<Learner::Routing> Learner::routing() const {
  if (!routing_totals_.defined()) {
    return std::nullopt;
  }
  const ScopedValue<std::string_view> op(Recording::op, "expert load");
  const auto own = routing_totals_.cpu();
  auto totals = own.clone();
  if (auto& everyone = everyone_in(pipelined.pipeline.mesh().world()); everyone.size() > 1) {
    everyone.all_reduce({.axis = "world"}, {own}, {totals})();
  }
  const auto counts = totals.slice(1, 0, -1);
  const auto routed = counts.index({counts.sum(1) > 0});
  const auto loads = routed / routed.mean(1, /*keepdim=*/true);
  return Routing{loads.max().item<double>(), loads.min().item<double>(),
                 balancing_weight_ != 0 ? std::optional(totals.select(1, -1).sum().item<double>())
                                        : std::nullopt};
}

void Learner::update(double learning_rate) {
  optimizer_->learning_rate = learning_rate;
  optimizer_->step_with(
      {std::exchange(clipping_factor_, {}), weight_copies_ ? &*weight_copies_ : nullptr});
  if (clipped_ != nullptr) {
    clip_logits();
  }
}

void Learner::clip_logits() {
  // Each pipeline has seen only its own rows of the batch, so the largest logits are all-reduced.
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
  const ScopedValue request(pipelined.model->loss_request, std::optional(models::LossRequest()));
  const auto total = pipelined.pipeline.evaluate(fields_of(batch), weighted_loss(1));
  pipelined.model->train();
  return total.item<double>();
}

bool Learner::has_finite_loss(const TokenBatch& batch) {
  auto* exported = dynamic_cast<ExportedLanguageModel*>(pipelined.model.get());
  if (exported == nullptr) {
    return std::isfinite(total_loss(batch));
  }
  const ScopedValue request(pipelined.model->loss_request, std::optional(models::LossRequest()));
  at::Tensor total;
  exported->try_out(
      [&] { total = pipelined.pipeline.evaluate(fields_of(batch), weighted_loss(1)); });
  return std::isfinite(total.item<double>());
}

StateDict Learner::state() {
  const auto& stage = pipelined.pipeline.stage();
  auto weights = state_dict(stage);
  // Frozen weights are not saved, since a resumed run reads them from the model's source again.
  for (const auto& parameter : stage.named_parameters()) {
    if (!is_trained(*parameter)) {
      weights.erase(parameter.key());
    }
  }
  auto moments = optimizer_->state_dict();
  std::erase_if(moments, [&](const auto& entry) {
    return !weights.contains(entry.first.substr(0, entry.first.rfind('.')));
  });
  auto all = with_prefix("model", weights);
  all.merge(with_prefix("optimizer", moments));
  all.merge(with_prefix("loss_scaler", scaler_.state_dict()));
  return all;
}

}  // namespace tessera::detail
