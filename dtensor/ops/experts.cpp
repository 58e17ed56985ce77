#include <numeric>

#include <torch/autograd.h>

#include <tessera/dtensor/experts.h>
#include <tessera/dtensor/fused.h>
#include <tessera/dtensor/ops/on_shards.h>
#include <tessera/dtensor/ops/row_exchange.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/kernels/products.h>
#include <tessera/runtime/support/device.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/scoped_value.h>
#include <tessera/runtime/support/values.h>

namespace tessera {

using namespace detail;

namespace {

constexpr std::string_view kExperts = "experts";

/// How a stack of matrices is laid out while it is used, and how its gradient then is.
/// Both are null if no tensor is distributed.
struct StackSpecs {
  SpecPtr used;
  SpecPtr gradient;
};

/// What each axis of the grid does. One that shards the experts takes tokens to them. One that
/// shards each expert's inner width needs all the tokens, and leaves Partial outputs.
struct ExpertLayouts {
  ExpertLayouts(const DeviceMesh& mesh, const at::Tensor& tokens, const at::Tensor& down)
      : mesh(mesh),
        given(layout_in_use(tokens, mesh)),
        rows(given),
        downs(layout_in_use(down, mesh)) {
    for (size_t axis = 0; axis < downs.axes.size(); ++axis) {
      auto& state = downs.axes[axis];
      state = state.cuts(1) ? AxisState{} : state;
      expert_axes |= state.cuts(0) ? axis_bit(axis) : 0;
      inner_axes |= state.cuts(2) ? axis_bit(axis) : 0;
      if (state.cuts(2) || rows.axes[axis].cuts(tokens.dim() - 1)) {
        rows.axes[axis] = {};
      }
    }
    // Ranks that have the same tokens divide them, or each expert would get them several times.
    if (const AxisMask whole = expert_axes & rows.axes_where(&AxisState::is_replicated)) {
      const auto leading = tokens.sizes().slice(0, tokens.dim() - 1);
      const Shard longest(std::ranges::max_element(leading) - leading.begin(), {.balanced = true});
      rows = place(rows, submesh(mesh, whole).flatten(), {longest}, kExperts);
    }
  }

  /// For a tensor with a row for each token. It is a sum over the ranks along `summed`.
  SpecPtr of_tokens(const at::Tensor& tensor, AxisMask summed = 0) const {
    return make_spec(mesh, Layout{tensor.sizes().vec(), rows.axes}.partial_on(summed));
  }

  /// `inner_dim` has `blocks` times the inner width.
  StackSpecs of_stack(const at::Tensor& stack, int64_t inner_dim, int64_t blocks) const {
    Layout layout{stack.sizes().vec(), downs.axes};
    for (auto& state : layout.axes) {
      state = state.cuts(2) ? AxisState::cut(inner_dim, state.owners.merged(blocks, 1)) : state;
    }
    const AxisMask other_tokens = rows.axes_where(&AxisState::is_cut) & ~expert_axes;
    return {make_spec(mesh, layout), make_spec(mesh, layout.partial_on(other_tokens))};
  }

  DeviceMesh mesh;
  /// Of the tokens as they come, of the tokens as they are routed, and of the stack `down`.
  Layout given;
  Layout rows;
  Layout downs;
  AxisMask expert_axes = 0;
  AxisMask inner_axes = 0;
};

/// This rank's choices in the order of their experts.
struct SortedChoices {
  SortedChoices(const at::Tensor& choices, int64_t experts) : counts(experts) {
    Sizes chosen(choices.numel());
    if (skips_values) {
      // A dry run has no values, and takes the routing to be balanced.
      std::ranges::generate(chosen, [&, next = int64_t{0}]() mutable { return next++ % experts; });
    } else {
      std::copy_n(dense_on_host(choices).const_data_ptr<int64_t>(), chosen.size(), chosen.begin());
    }
    for (const int64_t expert : chosen) {
      TESSERA_CHECK(expert >= 0 && expert < experts,
                    "mix_experts: a token has chosen expert {}, but there are {}.", expert,
                    experts);
      ++counts[expert];
    }
    Sizes next(experts);
    std::exclusive_scan(counts.begin(), counts.end(), next.begin(), int64_t{0});
    const auto both = at::empty({2, choices.numel()}, at::kLong);
    auto lists = both.accessor<int64_t, 2>();
    for (int64_t choice = 0; choice < choices.numel(); ++choice) {
      const int64_t place = next[chosen[choice]]++;
      lists[0][place] = choice;
      lists[1][choice] = place;
    }
    const auto there = send_to(choices.device(), both);
    order = there[0];
    places = there[1];
  }

  /// How many tokens chose each expert.
  Sizes counts;
  /// The choice at each place of the sorted order, and the place of each choice.
  at::Tensor order;
  at::Tensor places;
};

/// Exchanges the counts, and sets `counts` to those of this rank's experts over all senders. Rows
/// are received straight into the order of their experts.
RowExchange plan_dispatch(const ExpertLayouts& layouts, Sizes& counts) {
  const auto& grid = grid_of(layouts.mesh);
  const auto& line = grid.line(layouts.expert_axes);
  const ScopedValue op(Recording::op, kExperts);
  const std::string axis = layouts.expert_axes == grid.expert_axes ? "ep" : line.name;
  const auto all = line.group->share(counts, axis);
  RowExchange exchange{MeshState::of(layouts.mesh).grid,
                       layouts.expert_axes,
                       axis,
                       {},
                       RowExchange::Pieces(all.size()),
                       0};
  Sizes starts{0};
  std::partial_sum(counts.begin(), counts.end(), std::back_inserter(starts));
  for (const auto& peer : peers_along(layouts.expert_axes, grid.sizes, grid.coordinates())) {
    auto& ranges = exchange.sent.emplace_back();
    const auto held = layouts.downs.region(peer);
    for (const auto& experts : held[0]) {
      ranges.push_back({starts[experts.begin], starts[experts.end]});
    }
  }
  counts.clear();
  int64_t filled = 0;
  for (const int64_t expert : indices(layouts.downs.region(grid.coordinates())[0])) {
    const int64_t first = filled;
    for (size_t member = 0; member < all.size(); ++member) {
      exchange.received[member].push_back({filled, filled + all[member][expert]});
      filled += all[member][expert];
    }
    counts.push_back(filled - first);
  }
  for (const auto& theirs : all) {
    exchange.total += std::reduce(theirs.begin(), theirs.end());
  }
  return exchange;
}

struct StackUse final : torch::CustomClassHolder {
  StackUse(StackSpecs specs, Sizes counts) : specs(std::move(specs)), counts(std::move(counts)) {}

  at::Tensor matrices(const at::Tensor& stack) const {
    return specs.used ? shard_in_use(stack, *specs.used, stack.scalar_type()) : stack;
  }

  /// Visits each of this rank's experts with a function that takes its rows of a tensor.
  template <typename Visit>
  void for_each_expert(Visit visit) const {
    for (int64_t expert = 0, first = 0; expert < std::ssize(counts); first += counts[expert++]) {
      visit(expert, [&](const at::Tensor& rows) { return rows.narrow(0, first, counts[expert]); });
    }
  }

  /// Each row times its expert's matrix.
  at::Tensor times(const at::Tensor& rows, const at::Tensor& own) const {
    auto result = rows.new_empty({rows.size(0), own.size(2)});
    for_each_expert([&](int64_t expert, const auto& rows_of) {
      if (counts[expert] > 0) {
        write_product(rows_of(result), rows_of(rows), own[expert]);
      }
    });
    return result;
  }

  StackSpecs specs;
  Sizes counts;
  std::string module{Recording::module};
};

/// A Linear of each expert on its own plain rows. It saves the stack as it is stored, and not this
/// rank's matrices, so that FSDP can free those until backward.
struct StackedLinear : torch::autograd::Function<StackedLinear> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& stack, const c10::intrusive_ptr<StackUse>& use) {
    context->save_for_backward({stack.requires_grad() ? rows : at::Tensor(), stack});
    context->saved_data["use"] = c10::IValue::make_capsule(use);
    return use->times(rows, use->matrices(stack).mT());
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    TESSERA_CHECK(!at::GradMode::is_enabled(), "mix_experts has no second derivative.");
    const auto kept = context->saved_data["use"].toCapsule();
    const auto& use = static_cast<const StackUse&>(*kept);
    const ScopedValue<std::string_view> module(Recording::module, use.module);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const auto saved = context->get_saved_variables();
    const auto& upstream = gradients[0];
    Tensors results(3);
    if (context->needs_input_grad(0)) {
      results[0] = use.times(upstream, use.matrices(saved[1]));
    }
    if (context->needs_input_grad(1)) {
      const auto own =
          upstream.new_empty({std::ssize(use.counts), upstream.size(1), saved[0].size(1)});
      use.for_each_expert([&](int64_t expert, const auto& rows_of) {
        write_product(own[expert], rows_of(upstream).t(), rows_of(saved[0]));
      });
      results[1] = use.specs.gradient ? gradient_for(saved[1], own, use.specs.gradient) : own;
    }
    return results;
  }
};

/// The first three are this rank's plain parts, with a row for each token.
at::Tensor mix_rows(const at::Tensor& tokens, const at::Tensor& choices, const at::Tensor& weights,
                    const StackedExperts& experts, const ExpertLayouts* layouts) {
  const SortedChoices sorted(choices, experts.down.size(0));
  const std::array by_choice{tokens.size(0), choices.size(1), tokens.size(1)};
  const auto taking = [](const at::Tensor& list) {
    return [list](const at::Tensor& rows) { return rows.index_select(0, list); };
  };
  // Gradients are taken by the inverse order too, since sums by index have no fixed order on a GPU.
  auto rows = map_linearly(tokens, taking(sorted.order.floor_divide(choices.size(1))),
                           [by_choice, places = sorted.places](const at::Tensor& gradient) {
                             return gradient.index_select(0, places).view(by_choice).sum(1);
                           });
  auto counts = sorted.counts;
  std::optional<RowExchange> dispatch;
  if (layouts != nullptr && layouts->expert_axes != 0) {
    rows = dispatch.emplace(plan_dispatch(*layouts, counts))(rows, kExperts);
  }
  const auto through = [&](const at::Tensor& inputs, const at::Tensor& stack, int64_t inner_dim,
                           int64_t blocks) {
    auto specs = layouts != nullptr ? layouts->of_stack(stack, inner_dim, blocks) : StackSpecs{};
    return StackedLinear::apply(inputs, stack,
                                c10::make_intrusive<StackUse>(std::move(specs), counts));
  };
  const auto both = through(rows, experts.gate_up, /*inner_dim=*/1, /*blocks=*/2);
  const auto halves = both.split_with_sizes({both.size(1) / 2, both.size(1) / 2}, 1);
  const auto inner = experts.activation ? experts.activation(halves[0]) * halves[1]
                                        : fused::swiglu(halves[0], halves[1]);
  rows = through(inner, experts.down, /*inner_dim=*/2, /*blocks=*/1);
  if (dispatch) {
    rows = dispatch->reversed()(rows, kExperts);
  }
  rows = map_linearly(rows, taking(sorted.places), taking(sorted.order));
  return (rows.view(by_choice) * weights.unsqueeze(2)).sum(1);
}

void check_mixture(const at::Tensor& tokens, const at::Tensor& choices, const at::Tensor& weights,
                   const StackedExperts& experts) {
  const auto& down = experts.down;
  TESSERA_CHECK(
      tokens.dim() > 1 && choices.sizes() == weights.sizes() && choices.dim() == tokens.dim() &&
          choices.size(-1) > 0 && choices.scalar_type() == at::kLong &&
          choices.sizes().slice(0, choices.dim() - 1) == tokens.sizes().slice(0, tokens.dim() - 1),
      "mix_experts: tokens [..., width] need int64 choices and weights [..., k], but the "
      "shapes are {}, {} and {}.",
      tokens.sizes().vec(), choices.sizes().vec(), weights.sizes().vec());
  TESSERA_CHECK(down.dim() == 3 && down.size(1) == tokens.size(-1) &&
                    experts.gate_up.sizes().equals({down.size(0), 2 * down.size(2), down.size(1)}),
                "mix_experts: tokens of width {0} need stacks [experts, 2 * inner, {0}] and "
                "[experts, {0}, inner], not {1} and {2}.",
                tokens.size(-1), experts.gate_up.sizes().vec(), down.sizes().vec());
}

}  // namespace

at::Tensor mix_experts(const at::Tensor& tokens, const at::Tensor& choices,
                       const at::Tensor& weights, const StackedExperts& experts) {
  check_mixture(tokens, choices, weights, experts);
  const auto dtype = product_dtype(tokens);
  const auto cast = [&](const at::Tensor& stack) {
    const auto device = tokens.device().type();
    return at::autocast::is_autocast_enabled(device)
               ? at::autocast::cached_cast(dtype, stack, device)
               : stack;
  };
  const StackedExperts stacks{cast(experts.gate_up), cast(experts.down), experts.activation};
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto as_rows = [](const at::Tensor& tensor) { return tensor.flatten(0, -2); };
  const auto mesh = common_mesh_of({tokens, stacks.down, stacks.gate_up, choices, weights});
  if (!mesh) {
    return mix_rows(as_rows(tokens).to(dtype), as_rows(choices), as_rows(weights).to(dtype), stacks,
                    nullptr)
        .view(tokens.sizes());
  }
  const ExpertLayouts layouts(*mesh, tokens, stacks.down);
  const auto part_of_tokens = [&](const at::Tensor& tensor) {
    return unwrap_shard(relayout(tensor, layouts.of_tokens(tensor), ~AxisMask{0}, kExperts),
                        layouts.of_tokens(tensor, layouts.inner_axes), {.gets_new_memory = true});
  };
  const auto own_tokens = part_of_tokens(tokens.to(dtype));
  const auto own_choices = part_of_tokens(choices);
  const auto own_weights = part_of_tokens(weights.to(dtype));
  const auto mixed =
      mix_rows(as_rows(own_tokens), as_rows(own_choices), as_rows(own_weights), stacks, &layouts);
  return conform(
      wrap_shard(mixed.view(own_tokens.sizes()), layouts.of_tokens(tokens, layouts.inner_axes)),
      make_spec(*mesh, layouts.given), kExperts);
}

at::Tensor balancing_losses(const at::Tensor& probabilities, const at::Tensor& choices,
                            const at::Tensor& counted) {
  TESSERA_CHECK(probabilities.dim() == 3 && choices.dim() == 3,
                "balancing_losses: probabilities and choices must be [batch, length, ...], not {} "
                "and {}.",
                probabilities.sizes().vec(), choices.sizes().vec());
  const auto chosen = at::zeros_like(probabilities).scatter(2, choices, 1.0);
  // Stacked, so that a sharded sequence costs one all-reduce and not two.
  auto both = at::stack({probabilities, chosen}, 2);
  if (counted.defined()) {
    both = both * counted.ne(0).unsqueeze(2).unsqueeze(3);
  }
  auto sums = both.sum(1);
  if (const auto* state = state_of(sums)) {
    sums = conform(sums, make_spec(state->spec->mesh, state->spec->layout.reduced()),
                   "balancing loss");
  }
  const auto times_chosen = sums.detach().select(1, 1);
  const auto tokens = (times_chosen.sum(1) / choices.size(2)).clamp_min(1);
  return (sums.select(1, 0) * times_chosen).sum(1) * (probabilities.size(2) / tokens.square());
}

}  // namespace tessera
