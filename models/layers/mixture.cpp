#include <torch/csrc/autograd/graph_task.h>

#include <tessera/models/config_keys.h>
#include <tessera/models/decoder.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/values.h>

namespace tessera::models {
namespace {

thread_local RoutingRecorder* innermost_recorder = nullptr;

/// Drawn as a Linear's weight is.
at::Tensor new_weights(at::IntArrayRef sizes) {
  const double bound = 1 / std::sqrt(static_cast<double>(sizes.back()));
  return torch::empty(sizes).uniform_(-bound, bound);
}

at::Tensor in_sequences(const at::Tensor& values) {
  return values.dim() == 2 ? values.unsqueeze(0) : values;
}

}  // namespace

void check_mixture_options(const MixtureOptions& options) {
  check_size("the width", options.width);
  check_size("the width of an expert", options.inner_width);
  check_size("the number of experts", options.experts, 1 << 16);
  check_size("the width of the shared expert", options.shared_width, int64_t{1} << 28, 0);
  check_fraction("router_jitter_noise", options.jitter);
  check_size("n_group", options.groups, std::max<int64_t>(options.experts / 2, 1));
  check_multiple("the number of experts", options.experts, "n_group", options.groups);
  check_size("topk_group", options.groups_per_token, options.groups);
  check_size("num_experts_per_tok", options.experts_per_token,
             options.experts / options.groups * options.groups_per_token);
  activation_named(options.activation);
}

MixtureImpl::MixtureImpl(MixtureOptions given) : options(std::move(given)) {
  check_mixture_options(options);
  const int64_t count = options.experts;
  const int64_t width = options.width;
  const int64_t inner = options.inner_width;
  const auto gate = register_module("gate", std::make_shared<Module>("Router"));
  router = gate->register_parameter("weight", new_weights({count, width}));
  if (options.uses_sigmoids) {
    choice_bias_ = gate->register_buffer("e_score_correction_bias", torch::zeros({count}));
  }
  const auto stacks = register_module("experts", std::make_shared<Module>("Experts"));
  experts.gate_up =
      stacks->register_parameter("gate_up_proj", new_weights({count, 2 * inner, width}));
  experts.down = stacks->register_parameter("down_proj", new_weights({count, width, inner}));
  if (options.activation != "silu") {
    experts.activation = activation_named(options.activation);
  }
  if (options.shared_width > 0) {
    const DecoderParts parts{.shape = {.hidden_size = width,
                                       .intermediate_size = options.shared_width,
                                       .hidden_act = options.activation}};
    shared_experts_ = register_module("shared_experts", Mlp(parts));
  }
}

at::Tensor MixtureImpl::choose(const at::Tensor& scores) const {
  const at::NoGradGuard no_grad;
  auto ranks = choice_bias_.defined() ? scores + choice_bias_ : scores;
  if (options.groups_per_token < options.groups) {
    const auto grouped = ranks.unflatten(-1, {options.groups, -1});
    const auto merits = std::get<0>(grouped.topk(2, -1)).sum(-1);
    const auto best = std::get<1>(merits.topk(options.groups_per_token, -1));
    const auto is_left_out = at::zeros_like(merits).scatter(-1, best, 1.0).eq(0);
    ranks = grouped.masked_fill(is_left_out.unsqueeze(-1), -INFINITY).flatten(-2);
  }
  return std::get<1>(ranks.topk(options.experts_per_token, -1));
}

at::Tensor MixtureImpl::forward(const at::Tensor& input) {
  TESSERA_CHECK((input.dim() == 2 || input.dim() == 3) && input.size(-1) == options.width,
                "Mixture: the input must be [batch, length, {0}] or [length, {0}], not {1}.",
                options.width, input.sizes().vec());
  const auto tokens =
      is_training() && options.jitter > 0
          ? input * at::empty_like(input).uniform_(1 - options.jitter, 1 + options.jitter)
          : input;
  // Before the routed experts, which FSDP gathers apart from the rest of the block.
  const auto shared = shared_experts_ ? shared_experts_(tokens) : at::Tensor();
  const auto logits = [&] {
    // Rounded logits would tie, so the router computes in fp32 at least.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return at::linear(detail::widened(tokens), detail::widened(router));
  }();
  const auto scores = options.uses_sigmoids ? logits.sigmoid() : logits.softmax(-1);
  const auto choices = choose(scores);
  auto weights = scores.gather(-1, choices);
  if (options.rescales) {
    weights = weights / (weights.sum(-1, /*keepdim=*/true) + 1e-20);
  }
  weights = options.scale == 1 ? weights : weights * options.scale;
  for (auto* recorder = innermost_recorder; recorder != nullptr; recorder = recorder->outer_) {
    if (recorder->backward_pass_ == torch::autograd::get_current_graph_task_id()) {
      recorder->routings_.push_back(
          {in_sequences(scores), in_sequences(choices), !options.uses_sigmoids});
    }
  }
  const auto mixed = mix_experts(tokens, choices, weights, experts);
  return shared.defined() ? mixed + shared : mixed;
}

RoutingRecorder::RoutingRecorder()
    : outer_(std::exchange(innermost_recorder, this)),
      backward_pass_(torch::autograd::get_current_graph_task_id()) {}

RoutingRecorder::~RoutingRecorder() {
  auto** link = &innermost_recorder;
  while (*link != this) {
    link = &(*link)->outer_;
  }
  *link = outer_;
}

at::Tensor RoutingRecorder::balancing_loss(const at::Tensor& counted) const {
  TESSERA_CHECK(!routings_.empty(),
                "balancing_loss: no Mixture has run since the recorder was made.");
  at::Tensor total;
  for (const auto& [scores, choices, is_normalized] : routings_) {
    const auto loss =
        balancing_losses(is_normalized ? scores : scores / scores.sum(2, /*keepdim=*/true), choices,
                         counted)
            .mean();
    total = total.defined() ? total + loss : loss;
  }
  return total / std::ssize(routings_);
}

}  // namespace tessera::models
