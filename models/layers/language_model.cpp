#include <tessera/dtensor/extension.h>
#include <tessera/models/language_model.h>
#include <tessera/models/layers/hidden_states.h>
#include <tessera/models/mixture.h>
#include <tessera/plans/lora.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/random.h>
#include <tessera/runtime/support/error.h>

namespace tessera::models {
namespace {

/// Fills a parameter from a normal distribution, with the same values whether it is plain or built
/// under DeferredInit.
void draw(const std::string& name, const at::Tensor& parameter, double deviation) {
  const RandomStream stream(name);
  detail::draw_normal(parameter, 0, deviation);
}

/// For each token of `documents` [batch, length], the index at which its document starts.
at::Tensor document_starts(const at::Tensor& documents, const at::Tensor& indices) {
  const auto is_first = documents.ne(documents.roll(1, 1));
  return std::get<0>((is_first * indices).cummax(1));
}

/// Adds a block's balancing loss to the micro-batch's, and its routing to the request's totals.
void account_for_routing(const RoutingRecorder& recorder, const LossRequest& request, int64_t block,
                         int64_t mixtures, Activations& activations) {
  const auto& choices = recorder.routings().at(0).choices;
  at::Tensor loss;
  if (request.balancing_weight != 0) {
    const auto counted = activations.optional_field("counted");
    const double share = static_cast<double>(choices.size(0)) /
                         static_cast<double>(activations.whole_batch_rows() * mixtures);
    loss = recorder.balancing_loss(
               counted.defined() ? counted : activations.optional_field("attention_mask")) *
           share;
    activations.add_loss(loss * request.balancing_weight);
  }
  if (!request.routing_totals.defined() || !at::GradMode::is_enabled()) {
    return;
  }
  // The totals of all ranks will be added up, so replicas each count a part.
  const auto part = [](const at::Tensor& tensor) {
    return detail::grid_holding(tensor) != nullptr
               ? 1 / static_cast<double>(detail::replica_group(tensor).size())
               : 1;
  };
  const auto totals = request.routing_totals[block];
  const auto own = detail::local_values(choices).flatten();
  totals.index_add_(0, own, totals.new_full(own.sizes(), part(choices)));
  if (loss.defined()) {
    totals[-1].add_(detail::local_values(loss), part(loss));
  }
}

}  // namespace

LanguageModelImpl::LanguageModelImpl(std::string name, ModelConfig config)
    : Module(std::move(name)), config_(std::move(config)) {}

at::Tensor LanguageModelImpl::forward(const at::Tensor& tokens, const at::Tensor& attention_mask,
                                      const at::Tensor& position_ids, const at::Tensor& documents) {
  TESSERA_CHECK(tokens.dim() == 2, "{}: tokens must be [batch, length], not {}.", name(),
                tokens.sizes().vec());
  return forward_embeddings(embed(tokens), attention_mask, position_ids, documents);
}

at::Tensor LanguageModelImpl::loss(const at::Tensor& tokens, const at::Tensor& targets,
                                   const at::Tensor& attention_mask, const at::Tensor& position_ids,
                                   const at::Tensor& documents) {
  TESSERA_CHECK(tokens.dim() == 2 && targets.sizes() == tokens.sizes(),
                "{}: tokens and targets must both be [batch, length], not {} and {}.", name(),
                tokens.sizes().vec(), targets.sizes().vec());
  return run_segments(embed(tokens), {attention_mask, position_ids, documents}, targets) /
         targets.ne(CrossEntropyOptions().ignore_index).sum();
}

AttentionContext LanguageModelImpl::describe(const at::Tensor& input, const Extras& extras) {
  const auto& [padding, position_ids, documents] = extras;
  const int64_t length = input.size(1);
  const auto indices = at::arange(length, at::dtype(at::kLong).device(input.device()));
  AttentionContext context{
      .length = length,
      .positions = indices,
      .mask = {.padding = padding, .query_index = cache ? cache->next_index : at::Tensor()},
      .cache = cache};
  at::Tensor extents;
  if (documents.defined()) {
    context.mask.starts = document_starts(documents, indices);
    context.positions = indices - context.mask.starts;
    extents = length - document_starts(documents.flip(1), indices).flip(1) - context.mask.starts;
  }
  if (position_ids.defined()) {
    context.positions = position_ids.dim() == 1 ? position_ids.unsqueeze(0) : position_ids;
  }
  // In generation, RoPE scales by each row's own length, so that rows do not affect each other.
  if (cache) {
    extents = context.positions.amax(-1, /*keepdim=*/true) + 1;
  }
  for (auto& rope : ropes_) {
    context.rotations.push_back(rope(context.positions, extents));
  }
  return context;
}

at::Tensor LanguageModelImpl::total_loss(const at::Tensor& hidden, const AttentionContext& context,
                                         const at::Tensor& targets) {
  constexpr int64_t kMostWholeLogits = 1 << 24;
  const CrossEntropyOptions summed{.reduction = at::Reduction::Sum};
  // An adapter is a hook of the head, so it needs the logits.
  const auto children = named_children();
  const bool takes_chunks = targets.numel() * vocab_size() > kMostWholeLogits &&
                            children.contains("lm_head") &&
                            adapters_of(*children["lm_head"]).empty();
  if (auto input = takes_chunks ? head_input(hidden) : std::nullopt) {
    const auto& features = input->features;
    input->head.scatters_gradient = !config_.outline().has_tied_head;
    const detail::ScopedValue<std::string_view> module(detail::Recording::module, "lm_head");
    return linear_cross_entropy(features, input->head,
                                features.dim() == 2 ? targets.flatten() : targets, summed);
  }
  return cross_entropy(leave(hidden, context), targets, summed);
}

at::Tensor LanguageModelImpl::run_segment(size_t index, const at::Tensor& hidden,
                                          const AttentionContext& context,
                                          const at::Tensor& targets) {
  if (index > layers_.size()) {
    return targets.defined() ? total_loss(hidden, context, targets) : leave(hidden, context);
  }
  const auto next = index == 0 ? enter(hidden, context) : block(index - 1, hidden, context);
  return next.to(detail::hidden_dtype(next.device(), next.scalar_type()));
}

at::Tensor LanguageModelImpl::forward_embeddings(const at::Tensor& embeddings,
                                                 const at::Tensor& attention_mask,
                                                 const at::Tensor& position_ids,
                                                 const at::Tensor& documents) {
  return run_segments(embeddings, {attention_mask, position_ids, documents}, {});
}

at::Tensor LanguageModelImpl::run_segments(const at::Tensor& embeddings, const Extras& extras,
                                           const at::Tensor& targets) {
  const auto context = describe(embeddings, extras);
  const uint64_t key = detail::peek_random_key();
  const uint64_t keys_before = detail::count_random_keys();
  const auto part = detail::random_state().part;
  auto hidden = embeddings;
  for (size_t index = 0; index < layers_.size() + 2; ++index) {
    const detail::SegmentStream stream(key, index,
                                       part.samples > 0 ? part : BatchPart{0, embeddings.size(0)});
    hidden = run_segment(index, hidden, context, targets);
  }
  // A pass that draws nothing must leave the generator as it is, for the program's own draws.
  if (detail::count_random_keys() != keys_before) {
    detail::next_random_key();
  }
  return hidden;
}

Chain LanguageModelImpl::chain() {
  Chain chain{{entry_modules_}};
  for (int64_t index = 0; index < std::ssize(layers_); ++index) {
    chain.push_back({{block_name(config_, index)}});
  }
  chain.push_back({exit_modules_});
  const auto self = std::static_pointer_cast<LanguageModelImpl>(shared_from_this());
  // The segments of a stage follow each other on one micro-batch, and can share its context.
  struct Latest {
    Extras extras;
    std::optional<AttentionContext> context;
  };
  const auto latest = std::make_shared<Latest>();
  for (size_t index = 0; index < chain.size(); ++index) {
    chain[index].forward = [=](Activations& activations) {
      const auto tokens = activations.field("inputs");
      const Extras extras{activations.optional_field("attention_mask"),
                          activations.optional_field("position_ids"),
                          activations.optional_field("documents")};
      auto& context = latest->context;
      if (!context || context->length != tokens.size(1) || context->cache != self->cache ||
          !std::ranges::equal(extras, latest->extras, &at::Tensor::is_same)) {
        context = self->describe(tokens, latest->extras = extras);
      }
      auto& hidden = activations.tensors.at(0);
      const auto& request = self->loss_request;
      const RoutingRecorder recorder;
      hidden = self->run_segment(
          index, index == 0 ? self->embed(hidden) : hidden, *context,
          request && index > self->layers_.size() ? activations.field("targets") : at::Tensor());
      if (request && !recorder.routings().empty()) {
        account_for_routing(recorder, *request, static_cast<int64_t>(index) - 1,
                            self->config_.outline().mixtures, activations);
      }
    };
  }
  return chain;
}

nn::Linear LanguageModelImpl::register_head(const nn::Embedding& embedding, bool is_tied) {
  const auto& table = embedding->weight;
  return register_module(
      "lm_head",
      is_tied ? nn::tied_linear(table)
              : nn::Linear(torch::nn::LinearOptions(table.size(1), table.size(0)).bias(false)));
}

void LanguageModelImpl::initialize(double deviation) {
  const at::NoGradGuard no_grad;
  for (const auto& parameter : named_parameters()) {
    if (parameter.key().ends_with(".bias")) {
      parameter->zero_();
    } else if (parameter->dim() >= 2) {
      draw(parameter.key(), *parameter, deviation);
    }
  }
  for (const auto& module : named_modules("", /*include_self=*/false)) {
    if (const auto* own = dynamic_cast<const DrawsOwnWeights*>(module->get())) {
      own->draw_weights([&](const std::string& name, double own_deviation) {
        draw(module.key() + "." + name, module.value()->named_parameters()[name], own_deviation);
      });
    }
  }
}

}  // namespace tessera::models
