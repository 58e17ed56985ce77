#include <ATen/ATen.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <tessera/dtensor/tensor/access.h>
#include <tessera/dtensor/tensor/transfer.h>
#include <tessera/plans/gradients/accumulation.h>
#include <tessera/plans/gradients/gradient_memory.h>
#include <tessera/runtime/support/tensors.h>

namespace tessera::detail {
namespace {

/// The move of the parameter's gradient to the layout of `incoming`, if it only adds zeros.
MovePtr padding_move(const at::Tensor& parameter, const at::Tensor& incoming) {
  const auto& existing = parameter.grad();
  if (!existing.defined() || !incoming.defined() || existing.requires_grad() ||
      at::GradMode::is_enabled() || !parameter.requires_grad() || state_of(parameter) == nullptr ||
      state_of(existing) == nullptr || state_of(incoming) == nullptr ||
      existing.scalar_type() != incoming.scalar_type()) {
    return nullptr;
  }
  const auto& present = *state_of(existing)->spec;
  const auto& wanted = *state_of(incoming)->spec;
  if (present.grid().id != wanted.grid().id || present.layout == wanted.layout) {
    return nullptr;
  }
  const auto move = find_move(wanted.mesh, present.layout, wanted.layout);
  // Padding is followed at most by making replicas Partial, as on the replicate axis.
  const auto is_sum = [](const Hop& hop) { return hop.op == ReduceOp::Sum; };
  return move->hops[0].kind == Hop::Kind::Pad && std::ranges::all_of(move->hops, is_sum) ? move
                                                                                         : nullptr;
}

/// Whether nothing else can see the gradient's memory, so that it may be written. A weight's
/// gradient is often a transposed view, whose base only that view keeps alive.
bool is_only_reference(const at::Tensor& gradient) {
  auto& state = *state_of(gradient);
  const bool is_view = gradient.is_view();
  if (is_view) {
    // A view holds its base once, and once more in the function that undoes a replayed view.
    const auto& view = torch::autograd::impl::get_view_autograd_meta(gradient)->get_backward_view();
    if (view.base_.use_count() > (view.has_view_fn() ? 2U : 1U)) {
      return false;
    }
  }
  // The root state keeps one more reference to the storage that its tensors show.
  return gradient.use_count() == 1 && gradient.storage().use_count() <= (is_view ? 3U : 2U) &&
         !state.owner().original && state.local.storage().use_count() <= (state.base ? 2U : 1U) &&
         state.local.storage().nbytes() == state.local.nbytes();
}

void add_padded(const at::Tensor& total, const at::Tensor& shard, const MovePtr& move) {
  // Of the replicas of a shard, only the first counts in a sum.
  const bool is_counted =
      move->hops.size() == 1 || move->grid->line(move->hops[1].axes).group->index() == 0;
  if (!is_counted || shard.numel() == 0) {
    return;
  }
  if (const auto piece = piece_of(total, move->hops[0].received[0]); piece.is_alias_of(total)) {
    piece.add_(shard.reshape(piece.sizes()));
  } else {
    total.add_(move_shard(shard, move));
  }
}

/// Takes the place of autograd's accumulation. As a hook of the node, it runs after the tensor's
/// hooks have had their say, and not at all for `torch::autograd::grad`.
struct AddsShardToWhole final : torch::autograd::FunctionPreHook {
  explicit AddsShardToWhole(const at::Tensor& parameter) : parameter(parameter.getIntrusivePtr()) {}

  Tensors operator()(const Tensors& gradients) override {
    const at::Tensor owner(parameter.lock());
    const auto& incoming = gradients[0];
    const auto move = padding_move(owner, incoming);
    if (!move) {
      return gradients;
    }
    const auto& existing = owner.grad();
    {
      const at::AutoDispatchBelowADInplaceOrView guard;
      auto& state = *state_of(incoming);
      const bool reuses = is_only_reference(incoming) && state.local.is_contiguous();
      const auto whole = shard_on_device(state);
      const auto total = reuses ? whole : whole.clone(at::MemoryFormat::Contiguous);
      add_padded(total, shard_on_device(*state_of(existing)), move);
      relocate_gradient(existing, wrap(total, make_spec(state.spec->mesh, state.spec->layout)),
                        *gradient_spec(*state_of(owner)));
    }
    torch::autograd::impl::bump_version(existing);
    // Autograd adds nothing for an undefined gradient, but still runs the hooks that follow.
    return Tensors(1);
  }

  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> parameter;
};

}  // namespace

bool accumulate_without_padding(const at::Tensor& parameter, const at::Tensor& incoming) {
  const auto node = torch::autograd::impl::try_get_grad_accumulator(parameter);
  if (!node || !padding_move(parameter, incoming)) {
    return false;
  }
  // The node lives only as long as a graph uses it, so each new one needs the hook.
  const auto is_ours = [](const auto& hook) {
    return dynamic_cast<const AddsShardToWhole*>(hook.get()) != nullptr;
  };
  if (std::ranges::none_of(node->pre_hooks(), is_ours)) {
    node->add_pre_hook(std::make_unique<AddsShardToWhole>(parameter));
  }
  return true;
}

}  // namespace tessera::detail
