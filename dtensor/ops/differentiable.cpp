#include <torch/autograd.h>

#include <tessera/dtensor/dispatch/install.h>
#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/tensor/agreement.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Closure final : torch::CustomClassHolder {
  Closure(TensorFunction function, const GradientOptions& options)
      : function(std::move(function)), options(options) {}
  TensorFunction function;
  GradientOptions options;
  std::string module{Recording::module};
};

const Closure& closure_in(AutogradContext& context) {
  return static_cast<const Closure&>(*context.saved_data["backward"].toCapsule());
}

at::Tensor below_autograd(const TensorFunction& function, const at::Tensor& input) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return function(input);
}

struct Redistribute : torch::autograd::Function<Redistribute> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const TensorFunction* function, TensorFunction* gradient,
                            const GradientOptions* options) {
    context->set_materialize_grads(false);
    context->saved_data["backward"] =
        c10::IValue::make_capsule(c10::make_intrusive<Closure>(std::move(*gradient), *options));
    return below_autograd(*function, input);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto& closure = closure_in(*context);
    const ScopedValue<std::string_view> module(Recording::module, closure.module);
    const bool runs = gradients[0].defined() || closure.options.takes_missing;
    return {runs ? closure.function(gradients[0]) : at::Tensor(), {}, {}, {}};
  }
};

/// Null for a node that `with_gradient` has not made.
const GradientOptions* options_of(torch::autograd::Node& node) {
  auto* ours = dynamic_cast<torch::autograd::CppNode<Redistribute>*>(&node);
  return ours != nullptr ? &closure_in(ours->ctx_).options : nullptr;
}

bool is_true_on_any_rank(bool is_true, const Grid& grid, AxisMask axes) {
  const ScopedValue<std::string_view> op(Recording::op, "to_local");
  return std::ranges::max(grid.line(axes).group->share({is_true ? 1 : 0}))[0] != 0;
}

/// The factor by which one rank's part enters the value: 1 in a sum, and 1 / n in an average.
double weight_of_parts(const Spec& spec, AxisMask averaged = 0) {
  double weight = 1;
  for (size_t axis = 0; axis < spec.layout.axes.size(); ++axis) {
    const auto& state = spec.layout.axes[axis];
    TESSERA_CHECK(!state.is_partial() || state.is_additive(),
                  "the parts of a Partial({}) tensor have no gradient. Only sum and avg do.",
                  to_string(state.op));
    if (state == AxisState::partial(ReduceOp::Avg) || has_axis(averaged, axis)) {
      weight /= static_cast<double>(spec.grid().sizes[axis]);
    }
  }
  return weight;
}

at::Tensor memory_of(const at::Tensor& tensor) {
  const auto* state = state_of(tensor);
  return state != nullptr ? state->local : tensor;
}

/// A leaf takes for its `grad` any tensor that nothing else holds, even a new alias of a gradient
/// that another leaf gets too. So a copy is passed on in place of such an alias.
TensorFunction unshared(TensorFunction backward) {
  return [backward = std::move(backward)](const at::Tensor& gradient) {
    const auto result = backward(gradient);
    return gradient.defined() && !result.is_same(gradient) &&
                   memory_of(result).is_alias_of(memory_of(gradient))
               ? result.clone()
               : result;
  };
}

at::Tensor scaled(const at::Tensor& tensor, double factor) {
  return factor == 1 ? tensor : tensor * factor;
}

}  // namespace

at::Tensor with_gradient(const at::Tensor& input, const TensorFunction& forward,
                         TensorFunction backward, const GradientOptions& options) {
  install();
  auto output = at::GradMode::is_enabled() && input.requires_grad()
                    ? Redistribute::apply(input, &forward, &backward, &options)
                    : below_autograd(forward, input);
  if (options.aliases && !input.is_inference() && !output.is_inference()) {
    output.unsafeGetTensorImpl()->set_version_counter(
        input.unsafeGetTensorImpl()->version_counter());
  }
  return output;
}

at::Tensor relayout(const at::Tensor& tensor, const SpecPtr& target, AxisMask pinned,
                    std::string_view operation) {
  const ScopedValue<std::string_view> op(Recording::op, operation);
  auto* state = state_of(tensor);
  const auto source = spec_on(tensor, target->mesh);
  const bool same_grid = source->grid().id == target->grid().id;
  TESSERA_CHECK(same_grid || !tensor.requires_grad() || !at::GradMode::is_enabled() ||
                    std::ranges::is_permutation(source->grid().ranks, target->grid().ranks),
                "{}: a gradient cannot follow a move to a mesh of other ranks. Detach the tensor.",
                operation);
  const bool stays = state != nullptr && same_grid && source->layout == target->layout;
  const auto forward = [&](const at::Tensor& input) {
    if (!stays) {
      return moved_to(input, target);
    }
    auto view = c10::make_intrusive<TensorState>(
        current_shard(*state),
        make_spec(target->mesh, target->layout, target->marks, source->strides));
    view->base = state->owner().retained();
    return wrap(std::move(view));
  };
  const auto backward = [source, operation, was_plain = state == nullptr,
                         pinned = same_grid ? pinned : ~AxisMask{0}](const at::Tensor& gradient) {
    const auto given = spec_on(gradient, source->mesh);
    Layout layout = source->layout.reduced();
    for (size_t axis = 0; given->grid().id == source->grid().id && axis < layout.axes.size();
         ++axis) {
      if (!has_axis(pinned, axis)) {
        layout.axes[axis] = given->layout.axes[axis];
      }
    }
    const auto spec = make_spec(source->mesh, std::move(layout));
    const auto placed = conform(gradient, spec, operation);
    return was_plain && spec->layout.is_replicated() ? unwrap_shard(placed, spec) : placed;
  };
  return with_gradient(tensor, forward, unshared(backward), {.aliases = stays});
}

at::Tensor conform(const at::Tensor& tensor, const SpecPtr& target, std::string_view operation) {
  const auto* state = state_of(tensor);
  if (state != nullptr && state->spec->grid().id == target->grid().id &&
      state->spec->layout == target->layout) {
    return tensor;
  }
  return relayout(tensor, target, ~AxisMask{0}, operation);
}

at::Tensor unwrap_shard(const at::Tensor& tensor, SpecPtr gradient, const UnwrapOptions& options) {
  const auto& state = *state_of(tensor);
  const AxisMask differing =
      state.spec->grid().all_axes() & ~(state.spec->layout.axes_where(&AxisState::is_replicated) &
                                        gradient->layout.axes_where(&AxisState::is_replicated));
  const bool asks = options.is_given_to_program && differing != 0;
  const auto forward = [](const at::Tensor& input) {
    return current_shard(*state_of(input)).alias();
  };
  const auto backward = [=, spec = state.spec, like = state.local.options(),
                         gradient = std::move(gradient)](at::Tensor part) {
    // Where another rank has a gradient, it needs this rank's part of it too.
    if (asks && !is_true_on_any_rank(part.defined(), spec->grid(), differing)) {
      return part;
    }
    part = part.defined() ? tessera::full_tensor(part) : at::zeros(spec->local_sizes, like);
    if (differing == 0 && (options.claims_gradient || options.is_given_to_program)) {
      const ScopedValue<std::string_view> op(Recording::op,
                                             "the gradient of full_tensor or to_local");
      claim_plain(spec->mesh, part);
    }
    // All parts of a Partial sum get the same gradient, so a second derivative must count it once.
    const AxisMask equal = spec->layout.axes_where(&AxisState::is_partial) &
                           gradient->layout.axes_where(&AxisState::is_replicated);
    return scaled(wrap_shard(part, gradient, equal), 1 / weight_of_parts(*spec));
  };
  return with_gradient(tensor, forward, options.gets_new_memory ? backward : unshared(backward),
                       {.aliases = true, .takes_missing = asks, .part_axes = differing});
}

std::optional<AxisMask> axes_of_part(torch::autograd::Node& node) {
  const auto* options = options_of(node);
  return options != nullptr ? options->part_axes : std::nullopt;
}

bool makes_distributed_tensor(torch::autograd::Node& node) {
  const auto* options = options_of(node);
  return options != nullptr && !options->part_axes;
}

at::Tensor wrap_shard(const at::Tensor& shard, const SpecPtr& spec, AxisMask averaged) {
  const auto forward = [&](const at::Tensor& input) { return wrap(input.alias(), spec); };
  const auto backward = [spec, averaged](const at::Tensor& gradient) {
    const auto whole = make_spec(spec->mesh, spec->layout.reduced());
    // Each part adds to the value, so a gradient of this gradient is a sum over them.
    auto second = spec->layout;
    for (size_t axis = 0; axis < second.axes.size(); ++axis) {
      if (second.axes[axis].is_partial() ||
          (has_axis(averaged, axis) && spec->grid().sizes[axis] > 1)) {
        second.axes[axis] = AxisState::partial();
      }
    }
    return scaled(unwrap_shard(conform(gradient, whole, "from_local"),
                               make_spec(spec->mesh, std::move(second))),
                  weight_of_parts(*spec, averaged));
  };
  return with_gradient(shard, forward, unshared(backward), {.aliases = true});
}

}  // namespace tessera::detail
