#include <torch/autograd.h>

#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/rules/indices.h>
#include <tessera/dtensor/torch_hooks/interception.h>
#include <tessera/runtime/support/values.h>

// LibTorch makes the gradient of a lookup, a sum or a mean from the input's sizes alone, so it
// would be full-size on every rank. These formulas replace LibTorch's, and shard it like the input.
namespace tessera::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// A replacement gradient formula for an op that is linear in its first argument.
struct Adjoint {
  const char* op;
  /// Whether the formula is worth using, given how that argument is sharded.
  bool (*suits)(const OpCall& call, const Layout& cuts);
  /// Computes the gradient. In `call`, zeros that are sharded like the argument stand in for it.
  at::Tensor (*gradient)(const OpCall& call, const at::Tensor& incoming);
};

/// Zeros that are sharded like `tensor`. They take no memory, and count as a weight so that the
/// solver keeps their sharding.
at::Tensor zeros_cut_as(const at::Tensor& tensor) {
  auto spec = make_spec(state_of(tensor)->spec->mesh, lasting_cuts(tensor), {.is_weight = true},
                        Sizes(tensor.dim(), 0));
  auto shard = broadcast_zero(spec->local_sizes, tensor);
  return wrap(c10::make_intrusive<TensorState>(std::move(shard), std::move(spec)));
}

bool has_a_cut(const OpCall& /*call*/, const Layout& cuts) {
  return !cuts.is_replicated();
}

/// Shards a broadcast tensor as `wanted` is, on the axes that replicate it. Its shard stays
/// broadcast, where `conform` would allocate one. Nothing else may refer to `tensor`.
at::Tensor cut_further(const at::Tensor& tensor, const Spec& wanted) {
  const auto given = spec_on(tensor, wanted.mesh);
  if (given->grid().id != wanted.grid().id) {
    return tensor;
  }
  auto layout = given->layout;
  for (size_t axis = 0; axis < layout.axes.size(); ++axis) {
    if (layout.axes[axis].is_replicated()) {
      layout.axes[axis] = wanted.layout.axes[axis];
    }
  }
  const auto spec = make_spec(wanted.mesh, std::move(layout), {}, tensor.strides().vec());
  const auto cut = [&](const at::Tensor& input) {
    return wrap(c10::make_intrusive<TensorState>(shard_under(input, *spec), spec));
  };
  return with_gradient(tensor, cut, std::identity());
}

/// Reduces a Partial gradient on the axes that shard the input, while it is still small.
at::Tensor reduced_where_cut(const at::Tensor& gradient, const Spec& input) {
  const auto* state = state_of(gradient);
  if (state == nullptr || state->spec->grid().id != input.grid().id) {
    return gradient;
  }
  const auto& layout = state->spec->layout;
  const AxisMask axes =
      layout.axes_where(&AxisState::is_partial) & input.layout.axes_where(&AxisState::is_cut);
  if (axes == 0) {
    return gradient;
  }
  refuse_if_strict([&] { return fmt::format("to reduce {}", state->spec->to_string()); });
  return conform(gradient, make_spec(state->spec->mesh, layout.replicated_on(axes)), "sum");
}

at::Tensor sum_gradient(const OpCall& call, const at::Tensor& incoming) {
  const auto zeros = call.tensor();
  const auto dims = call.dims("dim", zeros.dim());
  // An empty list of dims means all of them.
  auto kept = dims.empty() ? Sizes(zeros.dim(), 1) : zeros.sizes().vec();
  for (const int64_t dim : dims) {
    kept[dim] = 1;
  }
  const auto& spec = *state_of(zeros)->spec;
  return cut_further(reduced_where_cut(incoming, spec).clone().reshape(kept).expand_as(zeros),
                     spec);
}

at::Tensor mean_gradient(const OpCall& call, const at::Tensor& incoming) {
  const int64_t count = call.tensor().numel() > 0 ? call.tensor().numel() / incoming.numel() : 1;
  return sum_gradient(call, incoming / count);
}

bool takes_a_cut_vocabulary(const OpCall& call, const Layout& cuts) {
  return cuts.sizes.size() == 2 && !cuts.cuts_of(0).empty() && !call.flag("scale_grad_by_freq");
}

at::Tensor embedding_gradient(const OpCall& call, const at::Tensor& incoming) {
  const auto table = call.tensor("weight");
  const auto indices = call.tensor("indices").flatten();
  auto rows = incoming.reshape({indices.numel(), table.size(1)});
  if (const int64_t padding = call["padding_idx"].toInt(); padding >= 0) {
    rows = rows.masked_fill(indices.eq(padding).unsqueeze(1), 0);
  }
  // On CUDA, `index_add` rounds after each row, and the gradient of `embedding` only once.
  return rows.is_cpu() ? table.index_add(0, indices, rows)
                       : widened(table).index_add(0, indices, widened(rows));
}

bool always(const OpCall& /*call*/, const Layout& /*cuts*/) {
  return true;
}

at::Tensor index_select_gradient(const OpCall& call, const at::Tensor& incoming) {
  return call.tensor().index_add(call["dim"].toInt(), call.tensor("index"), incoming);
}

at::Tensor gather_gradient(const OpCall& call, const at::Tensor& incoming) {
  return call.tensor().scatter_add(call["dim"].toInt(), call.tensor("index"), incoming);
}

bool has_no_mask(const OpCall& call, const Layout& /*cuts*/) {
  return std::ranges::none_of(listed_indices(call), [](const Operand& operand) {
    return operand.tensor.element_size() == 1;
  });
}

at::Tensor index_gradient(const OpCall& call, const at::Tensor& incoming) {
  return at::_unsafe_index_put(call.tensor(), call["indices"].toOptionalTensorList(), incoming,
                               /*accumulate=*/true);
}

constexpr std::array kAdjoints{
    Adjoint{"sum", has_a_cut, sum_gradient},
    Adjoint{"sum.dim_IntList", has_a_cut, sum_gradient},
    Adjoint{"mean", has_a_cut, mean_gradient},
    Adjoint{"mean.dim", has_a_cut, mean_gradient},
    Adjoint{"embedding", takes_a_cut_vocabulary, embedding_gradient},
    Adjoint{"index_select", always, index_select_gradient},
    Adjoint{"gather", always, gather_gradient},
    Adjoint{"index.Tensor", has_no_mask, index_gradient},
};

struct SavedCall final : torch::CustomClassHolder {
  SavedCall(const BoundCall& call, const Adjoint& adjoint)
      : op(call.op()), arguments(call.arguments()), adjoint(adjoint) {}
  c10::OperatorHandle op;
  Stack arguments;
  const Adjoint& adjoint;
  bool has_indices = false;
};

struct CutGradient : torch::autograd::Function<CutGradient> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const c10::intrusive_ptr<SavedCall>& saved) {
    const at::AutoDispatchBelowADInplaceOrView guard;
    Stack arguments = saved->arguments;
    auto result = BoundCall(saved->op, arguments).run()[0];
    // Autograd keeps the indices, so that it notices a change to them and can recompute them.
    Tensors operands;
    auto zeros = zeros_cut_as(input);
    transform_operands(saved->arguments, [&](size_t index, const at::Tensor& operand) {
      if (index > 0) {
        operands.push_back(operand);
      }
      return zeros;
    });
    context->set_materialize_grads(false);
    context->save_for_backward(operands);
    saved->has_indices = !operands.empty();
    context->saved_data["call"] = c10::IValue::make_capsule(saved);
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (!gradients[0].defined()) {
      return variable_list(2);
    }
    const auto capsule = context->saved_data["call"].toCapsule();
    const auto& saved = static_cast<const SavedCall&>(*capsule);
    // `get_saved_variables` refuses a second backward pass even if nothing was saved, while
    // LibTorch's `sum` allows one. So call it only if there are indices.
    const auto operands = saved.has_indices ? context->get_saved_variables() : Tensors();
    Stack arguments = saved.arguments;
    transform_operands(arguments, [&](size_t index, const at::Tensor& zeros) {
      return index > 0 ? operands[index - 1] : zeros;
    });
    return {saved.adjoint.gradient(BoundCall(saved.op, arguments), gradients[0]), {}};
  }
};

/// A sparse tensor cannot be distributed. The dense gradient has the same values.
void intercept_sparse_gradients() {
  for (const auto& [op, option] : {std::pair("embedding", "sparse"),
                                   {"_embedding_bag", "sparse"},
                                   {"gather", "sparse_grad"}}) {
    intercept(op, [option](const BoundCall& call) -> Tensors {
      if (!call.flag(option)) {
        return {};
      }
      Stack arguments = call.arguments();
      BoundCall dense(call.op(), arguments);
      dense.set(option, false);
      return dense.run();
    });
  }
}

}  // namespace

void intercept_cut_gradients() {
  intercept_sparse_gradients();
  for (const auto& adjoint : kAdjoints) {
    intercept(adjoint.op, [&adjoint](const BoundCall& call) -> Tensors {
      const auto& input = call.arguments()[0].toTensor();
      if (!at::GradMode::is_enabled() || !input.requires_grad() || state_of(input) == nullptr ||
          input.dim() == 0 || input._fw_grad(0).defined() ||
          !adjoint.suits(call, lasting_cuts(input))) {
        return {};
      }
      return {CutGradient::apply(input, c10::make_intrusive<SavedCall>(call, adjoint))};
    });
  }
}

}  // namespace tessera::detail
