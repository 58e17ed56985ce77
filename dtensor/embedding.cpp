#include <torch/autograd.h>

#include <tessera/dtensor/differentiable.h>
#include <tessera/dtensor/dispatch/op_entry.h>
#include <tessera/dtensor/support/library.h>

// LibTorch's gradient of `embedding` never sees the table, so it would be full-size on every rank.
// For a table that is sharded by vocabulary, this one takes its place.
namespace tessera::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Where the table's gradient can be summed with no communication.
Layout gradient_layout(const Spec& table, const Layout& rows) {
  Layout layout = table.layout.reduced().replicated_on(table.marks.storage);
  for (size_t axis = 0; axis < layout.axes.size(); ++axis) {
    const auto& state = rows.axes[axis];
    if (layout.axes[axis].is_replicated() && !state.is_replicated()) {
      layout.axes[axis] = state.cuts(1) ? state : AxisState::partial();
    }
  }
  return layout;
}

struct ShardedEmbedding : torch::autograd::Function<ShardedEmbedding> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& table,
                            const at::Tensor& indices, int64_t padding) {
    context->save_for_backward({indices});
    context->saved_data["table"] = table.detach();
    context->saved_data["padding"] = padding;
    const at::AutoDispatchBelowADInplaceOrView guard;
    return at::embedding(table, indices, padding);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto spec = state_of(context->saved_data["table"].toTensor())->spec;
    const auto indices = context->get_saved_variables()[0].flatten();
    auto rows = gradients[0].reshape({indices.numel(), spec->layout.sizes[1]});
    if (const int64_t padding = context->saved_data["padding"].toInt(); padding >= 0) {
      rows = rows.masked_fill(indices.eq(padding).unsqueeze(1), 0);
    }
    const auto given = spec_on(rows, spec->mesh);
    const auto layout = given->grid().id == spec->grid().id ? gradient_layout(*spec, given->layout)
                                                            : spec->layout.reduced();
    auto total = allocate(make_spec(spec->mesh, layout), rows.options());
    state_of(total)->local.zero_();
    return {total.index_add_(0, indices, rows), {}, {}};
  }
};

bool is_cut_by_vocabulary(const at::Tensor& table) {
  const auto* state = state_of(table);
  return state != nullptr && table.dim() == 2 &&
         !state->spec->layout.replicated_on(state->spec->marks.storage).cuts_of(0).empty();
}

void embedding(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 5);
  const auto& table = arguments[0].toTensor();
  const bool scales = arguments[3].toBool();
  if (!at::GradMode::is_enabled() || !table.requires_grad() || scales ||
      !is_cut_by_vocabulary(table)) {
    op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
    return;
  }
  auto result = ShardedEmbedding::apply(table, arguments[1].toTensor(), arguments[2].toInt());
  torch::jit::drop(*stack, 5);
  stack->emplace_back(std::move(result));
}

}  // namespace

void install_embedding_gradient() {
  for (const auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA}) {
    auto& library = lasting_library(torch::Library::IMPL, "aten", key);
    library.impl("embedding", torch::CppFunction::makeFromBoxedFunction<&embedding>());
  }
}

}  // namespace tessera::detail
