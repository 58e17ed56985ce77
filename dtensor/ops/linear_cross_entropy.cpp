#include <ATen/OpMathType.h>
#include <torch/autograd.h>
#include <torch/csrc/autograd/graph_task.h>

#include <tessera/dtensor/ops/on_shards.h>
#include <tessera/dtensor/ops/row_losses.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/kernels/products.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera {

using namespace detail;

namespace {

constexpr std::string_view kHeadLoss = "linear_cross_entropy";

/// Each chunk reads the whole weight and adds to its whole gradient, so it must not be too small.
int64_t rows_in_chunk(int64_t classes, c10::Device device) {
  const int64_t logits = device.is_cpu() ? 1 << 25 : 1 << 28;
  return std::max<int64_t>(logits / classes, 128);
}

struct HeadCall final : torch::CustomClassHolder {
  LinearHead head;
  Classes classes;
  /// The ranks that share the classes must take the same chunks, though their shares may differ.
  int64_t chunk = 0;
  double smoothing = 0;
  bool differentiates_features = false;
  bool differentiates_weight = false;
  /// How the weight is laid out while it is used, how its gradient is as it is computed, and how as
  /// it waits for backward. Null if no tensor is distributed.
  SpecPtr used;
  SpecPtr computed;
  SpecPtr gradient;
};

/// The sum of the losses of this rank's rows, as [1]. Backward only scales the gradients.
struct ChunkedHeadLoss : torch::autograd::Function<ChunkedHeadLoss> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& features,
                            const at::Tensor& weight, const at::Tensor& targets,
                            const c10::intrusive_ptr<HeadCall>& call) {
    const auto dtype = features.scalar_type();
    const auto matrix = call->used ? shard_in_use(weight, *call->used, dtype) : weight.to(dtype);
    const auto wide = features.options().dtype(at::toOpMathType(dtype));
    const auto losses = at::empty({features.size(0)}, wide);
    const auto of_features =
        call->differentiates_features ? features.new_empty(features.sizes()) : at::Tensor();
    const auto of_weight =
        call->differentiates_weight ? at::zeros(matrix.sizes(), wide) : at::Tensor();
    const auto room = features.new_empty({std::min(call->chunk, features.size(0)), matrix.size(0)});
    const double scale = call->head.scale;
    const auto cap = call->head.cap;
    for (int64_t first = 0; first < features.size(0); first += call->chunk) {
      const auto rows_of = [&](const at::Tensor& all) {
        return all.slice(0, first, first + call->chunk);
      };
      const auto logits = room.slice(0, 0, features.size(0) - first);
      write_product(logits, rows_of(features), matrix.t());
      if (cap) {
        logits.mul_(scale / *cap).tanh_().mul_(*cap);
      } else if (scale != 1) {
        logits.mul_(scale);
      }
      const auto [own, softmax] =
          RowSoftmax::with_losses(logits, rows_of(targets), call->classes, call->smoothing);
      rows_of(losses).copy_(own);
      if (!of_features.defined() && !of_weight.defined()) {
        continue;
      }
      const auto of_logits =
          softmax.gradient(logits, at::full_like(own, scale), call->classes.total, call->smoothing,
                           /*may_overwrite=*/!cap);
      if (cap) {
        of_logits.mul_(logits.div_(*cap).square_().neg_().add_(1));
      }
      if (of_features.defined()) {
        write_product(rows_of(of_features), of_logits, matrix);
      }
      if (of_weight.defined()) {
        write_product(of_weight, of_logits.t(), rows_of(features), /*adds=*/true);
      }
    }
    const bool scatters = of_weight.defined() && call->gradient != call->computed;
    context->save_for_backward(
        {of_features,
         scatters ? shard_under(wrap(of_weight, call->computed), *call->gradient) : of_weight});
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return losses.sum(0, /*keepdim=*/true);
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    TESSERA_CHECK(!at::GradMode::is_enabled(),
                  "linear_cross_entropy can be differentiated only once.");
    const auto kept = context->saved_data["call"].toCapsule();
    const auto& call = static_cast<const HeadCall&>(*kept);
    auto saved = context->get_saved_variables();
    const auto factor = gradients[0].squeeze(0);
    // The weight's gradient is large, so it is scaled in place unless a later pass may need it.
    const bool is_last_use = !torch::autograd::get_current_graph_task_keep_graph();
    Tensors results(4);
    if (context->needs_input_grad(0)) {
      results[0] = saved[0] * factor;
    }
    if (context->needs_input_grad(1)) {
      const auto own = (is_last_use ? saved[1].detach().mul_(factor) : saved[1] * factor)
                           .to(call.head.weight.scalar_type());
      results[1] = call.gradient ? gradient_for(call.head.weight, own, call.gradient) : own;
    }
    return results;
  }
};

/// Takes this rank's plain features and targets.
at::Tensor sum_in_chunks(const at::Tensor& features, const at::Tensor& targets,
                         const c10::intrusive_ptr<HeadCall>& call, int64_t ignore_index) {
  const auto& [total, held, line] = call->classes;
  const int64_t sharers = line != nullptr ? line->group->size() : 1;
  call->chunk = rows_in_chunk((total + sharers - 1) / sharers, features.device());
  return ChunkedHeadLoss::apply(features.reshape({targets.numel(), features.size(-1)}),
                                call->head.weight, flat_targets(targets, total, ignore_index),
                                call);
}

/// An axis that shards the classes needs all the rows. Any other leaves the rows as they are.
at::Tensor distributed_sum(const at::Tensor& features, const at::Tensor& targets,
                           const DeviceMesh& mesh, const c10::intrusive_ptr<HeadCall>& call,
                           int64_t ignore_index) {
  auto matrix = layout_in_use(call->head.weight, mesh);
  auto rows = layout_in_use(features, mesh);
  for (size_t axis = 0; axis < rows.axes.size(); ++axis) {
    matrix.axes[axis] = matrix.axes[axis].cuts(0) ? matrix.axes[axis] : AxisState{};
    if (matrix.axes[axis].is_cut() || rows.axes[axis].cuts(features.dim() - 1)) {
      rows.axes[axis] = {};
    }
  }
  const AxisMask class_axes = matrix.axes_where(&AxisState::is_cut);
  const AxisMask row_axes = rows.axes_where(&AxisState::is_cut);
  call->used = make_spec(mesh, matrix);
  call->gradient = call->computed = make_spec(mesh, matrix.partial_on(row_axes));
  const auto stored = spec_on(call->head.weight, mesh);
  if (call->head.scatters_gradient && stored->marks.storage != 0 &&
      stored->grid().id == grid_of(mesh).id) {
    auto layout = call->computed->layout;
    for (size_t axis = 0; axis < layout.axes.size(); ++axis) {
      layout.axes[axis] =
          (has_axis(stored->marks.storage, axis) ? stored->layout : layout).axes[axis];
    }
    call->gradient = make_spec(mesh, layout);
  }
  call->classes.held = call->used->region()[0];
  call->classes.line = &grid_of(mesh).line(class_axes);
  const auto own_features =
      unwrap_shard(relayout(features, make_spec(mesh, rows), ~AxisMask{0}, kHeadLoss),
                   make_spec(mesh, rows.partial_on(class_axes)), {.gets_new_memory = true});
  const auto own_targets =
      shard_under(targets, *make_spec(mesh, {targets.sizes().vec(), rows.axes}));
  return wrap_shard(sum_in_chunks(own_features, own_targets, call, ignore_index),
                    make_spec(mesh, replicated_layout(mesh, {1}).partial_on(row_axes)));
}

}  // namespace

at::Tensor linear_cross_entropy(const at::Tensor& features, const LinearHead& head,
                                const at::Tensor& targets, const CrossEntropyOptions& options) {
  check_targets(features, targets, options, kHeadLoss);
  const auto& weight = head.weight;
  TESSERA_CHECK(
      weight.dim() == 2 && weight.size(0) > 0 && weight.size(1) == features.size(-1),
      "linear_cross_entropy: features of width {0} need a weight [classes, {0}], not {1}.",
      features.size(-1), weight.sizes().vec());
  TESSERA_CHECK(
      options.reduction != at::Reduction::None,
      "linear_cross_entropy gives a sum or a mean. For each row's loss, use cross_entropy.");
  const ScopedValue op(Recording::op, kHeadLoss);
  const auto narrow = features.to(product_dtype(features));
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto call = c10::make_intrusive<HeadCall>();
  call->head = head;
  call->classes = {weight.size(0), {{0, weight.size(0)}}};
  call->smoothing = options.label_smoothing;
  call->differentiates_features = at::GradMode::is_enabled() && features.requires_grad();
  call->differentiates_weight = at::GradMode::is_enabled() && weight.requires_grad();
  const auto classes = targets.to(at::kLong);
  const auto mesh = common_mesh_of({weight, features, targets});
  const auto total = (mesh ? distributed_sum(narrow, classes, *mesh, call, options.ignore_index)
                           : sum_in_chunks(narrow, classes, call, options.ignore_index))
                         .sum();
  return options.reduction == at::Reduction::Sum ? total
                                                 : total / classes.ne(options.ignore_index).sum();
}

}  // namespace tessera
