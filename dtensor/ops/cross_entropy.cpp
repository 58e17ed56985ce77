#include <torch/autograd.h>

#include <tessera/dtensor/cross_entropy.h>
#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/ops/row_losses.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera {

using namespace detail;

namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// The loss of each row of a shard of logits. Rows whose target is -1 count for nothing.
struct RowLosses : torch::autograd::Function<RowLosses> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& logits,
                            const at::Tensor& targets, const Classes* classes, double smoothing) {
    auto [losses, rows] = RowSoftmax::with_losses(logits, targets, *classes, smoothing);
    context->save_for_backward({logits, rows.top, rows.mass, rows.places, rows.ignored});
    context->saved_data["smoothing"] = smoothing;
    context->saved_data["classes"] = classes->total;
    return losses;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    TESSERA_CHECK(!at::GradMode::is_enabled(),
                  "cross_entropy can be differentiated only once. For a gradient of a gradient, "
                  "use torch::nn::functional::cross_entropy.");
    const auto saved = context->get_saved_variables();
    const RowSoftmax rows{saved[1], saved[2], saved[3], saved[4]};
    return {
        rows.gradient(saved[0], full_tensor(gradients[0]), context->saved_data["classes"].toInt(),
                      context->saved_data["smoothing"].toDouble()),
        {},
        {},
        {}};
  }
};

at::Tensor shard_losses(const at::Tensor& logits, const at::Tensor& targets, const Classes& classes,
                        const CrossEntropyOptions& options) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return RowLosses::apply(logits.reshape({targets.numel(), logits.size(-1)}),
                          flat_targets(targets, classes.total, options.ignore_index), &classes,
                          options.label_smoothing)
      .view(targets.sizes());
}

at::Tensor distributed_losses(const at::Tensor& logits, const at::Tensor& targets,
                              const CrossEntropyOptions& options) {
  const auto& leader = *state_of(is_distributed_tensor(logits) ? logits : targets)->spec;
  Layout layout = leader.layout.reduced();
  layout.sizes = logits.sizes().vec();
  AxisMask class_axes = 0;
  for (size_t axis = 0; axis < layout.axes.size(); ++axis) {
    class_axes |= layout.axes[axis].cuts(logits.dim() - 1) ? axis_bit(axis) : 0;
  }
  const auto spec = make_spec(leader.mesh, layout);
  const auto rows =
      make_spec(leader.mesh, {targets.sizes().vec(), layout.replicated_on(class_axes).axes});
  const Classes classes{logits.size(-1), spec->region().back(), &spec->grid().line(class_axes)};
  const auto shard =
      unwrap_shard(conform(logits, spec, "cross_entropy"), spec, {.gets_new_memory = true});
  return wrap_shard(shard_losses(shard, shard_under(targets, *rows), classes, options), rows);
}

}  // namespace

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                         const CrossEntropyOptions& options) {
  check_targets(logits, targets, options, "cross_entropy");
  const ScopedValue<std::string_view> op(Recording::op, "cross_entropy");
  const auto classes = targets.to(at::kLong);
  auto losses =
      is_distributed_tensor(logits) || is_distributed_tensor(targets)
          ? distributed_losses(logits, classes, options)
          : shard_losses(logits, classes, {logits.size(-1), {{0, logits.size(-1)}}}, options);
  if (options.reduction == at::Reduction::None) {
    return losses;
  }
  return options.reduction == at::Reduction::Sum
             ? losses.sum()
             : losses.sum() / classes.ne(options.ignore_index).sum();
}

}  // namespace tessera
