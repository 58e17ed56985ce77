#include <torch/autograd.h>

#include <tessera/dtensor/ops/aliases.h>
#include <tessera/dtensor/tensor/lent_copies.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/weak_tensor_map.h>

namespace tessera::detail {
namespace {

namespace autograd = torch::autograd;

/// Makes a view again. Autograd does so on the view's base when that has a new history, and in
/// backward on the base's gradient, to send the view's part of it through an in-place op.
using Remake = std::function<at::Tensor(const at::Tensor& tensor, bool is_gradient)>;

class ViewFunction final : public autograd::ViewFunc {
 public:
  explicit ViewFunction(TensorFunction function) : function_(std::move(function)) {}

  at::Tensor operator()(const at::Tensor& base) const override { return function_(base); }
  std::unique_ptr<ViewFunc> clone_and_set(
      std::optional<std::vector<c10::SymInt>> /*sizes*/,
      std::optional<std::vector<at::Tensor>> /*tensors*/) const override {
    return std::make_unique<ViewFunction>(function_);
  }

 private:
  TensorFunction function_;
};

/// A state for a plain tensor's own memory.
StatePtr replicated_state(const at::Tensor& plain, const DeviceMesh& mesh) {
  return c10::make_intrusive<TensorState>(
      plain.tensor_data(),
      make_spec(mesh, replicated_layout(mesh, plain.sizes()), {}, plain.strides().vec()));
}

/// In backward, autograd replays the view on the base's gradient and writes to the result. That
/// gradient may be plain, and a write to a redistributed copy could not reach it, so wrap it first.
void distribute_gradient_first(autograd::ViewInfo& info, const DeviceMesh& mesh) {
  info.view_fn_ = std::make_unique<ViewFunction>(
      [inner = std::shared_ptr(std::move(info.view_fn_)), mesh](const at::Tensor& base) {
        if (state_of(base) == nullptr) {
          rebind(base, wrap(replicated_state(base, mesh)));
        }
        return (*inner)(base);
      });
}

/// A tensor with the data of `data` and the history of `result`, which is a view of `tensor`.
at::Tensor as_view_of(const at::Tensor& tensor, at::Tensor data, const at::Tensor& result,
                      const Remake& remake) {
  if (tensor.is_inference() || data.is_inference()) {
    return data;
  }
  data.unsafeGetTensorImpl()->set_version_counter(tensor.unsafeGetTensorImpl()->version_counter());
  if (!at::GradMode::is_enabled() || !(tensor.is_floating_point() || tensor.is_complex())) {
    return data;
  }
  const auto* parent = autograd::impl::get_view_autograd_meta(tensor);
  const bool has_parent = parent != nullptr && parent->has_bw_view();
  const auto base = has_parent ? parent->get_backward_view().base_ : tensor;
  auto function = std::make_unique<ViewFunction>(
      [remake, base = WeakTensor(base.getIntrusivePtr())](const at::Tensor& given) {
        const auto* root = (given.is_view() ? given._base() : given).unsafeGetTensorImpl();
        return remake(given, root != base._unsafe_get_target());
      });
  const auto no_inverse = [](const at::Tensor& /*view*/) -> at::Tensor {
    fail("a distributed tensor cannot be rebuilt from a view of it.");
  };
  auto info = has_parent
                  ? parent->get_backward_view().chain(tensor, data, std::move(function), no_inverse)
                  : autograd::ViewInfo(tensor, std::move(function), no_inverse);
  if (const auto* state = state_of(base)) {
    distribute_gradient_first(info, state->spec->mesh);
  }
  data = autograd::make_variable_differentiable_view(
      data, std::move(info), std::nullopt, /*shared_view_info=*/false,
      has_parent ? parent->get_creation_meta() : autograd::CreationMeta::DEFAULT);
  if (result.requires_grad()) {
    autograd::impl::set_gradient_edge(data, autograd::impl::gradient_edge(result));
  }
  return data;
}

/// Throws if the spec is Partial with any op but a sum. Autograd can follow a write to a shard only
/// if the shard's gradient is the tensor's own, with no factor.
void check_writable_in_graph(const Spec& spec) {
  const auto is_plain_sum = [](const AxisState& axis) {
    return !axis.is_partial() || axis.op == ReduceOp::Sum;
  };
  TESSERA_CHECK(std::ranges::all_of(spec.layout.axes, is_plain_sum),
                "no gradient can follow an in-place op on the part of {}. Write to a clone.",
                spec.to_string());
}

/// Autograd's side of `copy_`, for two tensors on the same memory.
struct ShareHistory : autograd::Function<ShareHistory> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& target,
                            const at::Tensor& /*source*/) {
    context->mark_dirty({target});
    context->set_materialize_grads(false);
    return target;
  }

  static autograd::variable_list backward(autograd::AutogradContext* /*context*/,
                                          const autograd::variable_list& gradients) {
    return {gradients[0].defined() ? at::zeros_like(gradients[0]) : at::Tensor(), gradients[0]};
  }
};

}  // namespace

at::Tensor moved_view(const at::Tensor& tensor, const SpecPtr& target, AxisMask pinned,
                      std::string_view operation) {
  return as_moved_view(tensor, relayout(tensor, target, pinned, operation), pinned, operation);
}

at::Tensor as_moved_view(const at::Tensor& tensor, const at::Tensor& moved, AxisMask pinned,
                         std::string_view operation) {
  auto& state = *state_of(moved);
  const auto target = state.spec;
  auto* source = state_of(tensor);
  // Writes cannot be passed between grids, and a deferred tensor has no values to keep equal.
  if (state.initializer || (source != nullptr && source->spec->grid().id != target->grid().id)) {
    return moved;
  }
  if (!state.base && !state.original) {
    auto original = source != nullptr ? source->retained() : replicated_state(tensor, target->mesh);
    if (source == nullptr && !tensor.is_inference()) {
      original->writes.watch(tensor.unsafeGetTensorImpl()->version_counter());
    }
    keep_equal(state, std::move(original));
  }
  return as_view_of(tensor, wrap(state.retained()), moved,
                    [=](const at::Tensor& given, bool /*is_gradient*/) {
                      return moved_view(given, target, pinned, operation);
                    });
}

at::Tensor local_view(const at::Tensor& tensor, const SpecPtr& gradient) {
  auto& state = *state_of(tensor);
  refuse_other_stage(state);
  const auto shard = unwrap_shard(tensor, gradient, {.is_given_to_program = true});
  auto part = as_view_of(tensor, shard.tensor_data(), shard,
                         [gradient, spec = state.spec](const at::Tensor& given, bool is_gradient) {
                           if (!is_gradient) {
                             return local_view(given, gradient);
                           }
                           check_writable_in_graph(*spec);
                           return local_view(moved_view(given, gradient, ~AxisMask{0}, "to_local"),
                                             make_spec(gradient->mesh, gradient->layout.reduced()));
                         });
  auto& owner = state.owner();
  if (!part.is_inference()) {
    owner.writes.watch(part.unsafeGetTensorImpl()->version_counter());
  }
  if (owner.gatherer) {
    owner.gatherer->expose(owner);
  }
  if (owner.original) {
    lend_copy(state, part);
  }
  return part;
}

at::Tensor global_view(const at::Tensor& shard, const SpecPtr& spec) {
  auto tensor = wrap_shard(shard, spec);
  auto& state = *state_of(tensor);
  if (!state.local.is_alias_of(shard)) {
    return tensor;
  }
  if (!shard.is_inference()) {
    state.writes.watch(shard.unsafeGetTensorImpl()->version_counter());
  }
  return as_view_of(
      shard, tensor.tensor_data(), tensor, [spec](const at::Tensor& given, bool is_gradient) {
        if (!is_gradient) {
          return global_view(given, spec);
        }
        check_writable_in_graph(*spec);
        TESSERA_CHECK(state_of(given) == nullptr,
                      "from_local: a part that is written in place is also used as a replicated "
                      "tensor. Use only the distributed tensor.");
        return global_view(given, make_spec(spec->mesh, spec->layout.reduced()));
      });
}

Loan::Loan(at::Tensor original, at::Tensor moved)
    : original(std::move(original)),
      moved(std::move(moved)),
      changes(state_of(this->moved)->changes()),
      history(this->moved.grad_fn().get()) {}

bool Loan::shares_memory() const {
  auto* state = state_of(original);
  return state != nullptr && &state->owner() == &state_of(moved)->owner();
}

bool Loan::was_written() const {
  return state_of(moved)->changes() != changes;
}

void Loan::pass_on(bool is_written) const {
  const bool has_new_history = moved.grad_fn().get() != history;
  if (!shares_memory()) {
    if (is_written) {
      const at::AutoGradMode records(has_new_history);
      original.copy_(moved);
    }
  } else if (has_new_history) {
    // Only the history changes, so restore the version, or autograd would refuse the tensors that
    // the function saved.
    auto counter = original.unsafeGetTensorImpl()->version_counter();
    const auto version = counter.current_version();
    ShareHistory::apply(original, moved);
    counter.set_version(version);
    // A view notes the version at which its history was made, and must not keep the later one.
    std::ignore = original.grad_fn();
  }
}

}  // namespace tessera::detail
