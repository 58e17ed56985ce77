#include <torch/autograd.h>

#include <tessera/dtensor/cross_entropy.h>
#include <tessera/dtensor/distributed_tensor.h>
#include <tessera/dtensor/ops/differentiable.h>
#include <tessera/dtensor/rules/indices.h>
#include <tessera/runtime/comm/recording.h>
#include <tessera/runtime/kernels/table.h>
#include <tessera/runtime/support/error.h>
#include <tessera/runtime/support/scoped_value.h>

namespace tessera {

using namespace detail;

namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// This rank's share of the classes, and who has the rest.
struct Classes {
  int64_t total;
  Intervals held;
  const Grid::Line* line = nullptr;
};

/// Stacks every rank's `values`, which have one shape.
at::Tensor from_all_ranks(const at::Tensor& values, const Grid::Line* line) {
  if (line == nullptr || line->group->size() == 1) {
    return values.unsqueeze(0);
  }
  auto sizes = values.sizes().vec();
  sizes.insert(sizes.begin(), line->group->size());
  auto all = values.new_empty(sizes);
  std::vector<Message> outputs;
  for (const auto& part : all.unbind()) {
    outputs.push_back({part});
  }
  line->group->all_gather({.axis = line->name}, {values}, outputs)();
  return all;
}

/// The loss of each row of a shard of logits. Rows whose target is -1 count for nothing.
struct RowLosses : torch::autograd::Function<RowLosses> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& logits,
                            const at::Tensor& targets, const Classes* classes, double smoothing) {
    const auto ignored = targets.lt(0);
    const auto places =
        local_positions(targets.clamp_min(0), classes->held, classes->total).unsqueeze(1);
    const auto own = kernel_table().logit_statistics(logits.device(), logits, smoothing > 0);
    if (logits.size(1) > 0) {
      const auto picked = logits.gather(1, places.clamp_min(0)).masked_fill_(places.lt(0), 0);
      own[2]
          .mul_(smoothing / static_cast<double>(classes->total))
          .add_(picked.squeeze(1), 1 - smoothing);
    }
    const auto all = from_all_ranks(own, classes->line);
    const auto top = all.select(1, 0).amax(0);
    const auto mass = (all.select(1, 1) * (all.select(1, 0) - top).exp()).sum(0);
    context->save_for_backward({logits, top.unsqueeze(1), mass.unsqueeze(1), places, ignored});
    context->saved_data["smoothing"] = smoothing;
    context->saved_data["classes"] = classes->total;
    return (top - all.select(1, 2).sum(0) + mass.log()).masked_fill_(ignored, 0);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    TESSERA_CHECK(!at::GradMode::is_enabled(),
                  "cross_entropy can be differentiated only once. For a gradient of a gradient, "
                  "use torch::nn::functional::cross_entropy.");
    const auto saved = context->get_saved_variables();
    const auto& [logits, top, mass, places] = std::tie(saved[0], saved[1], saved[2], saved[3]);
    const double smoothing = context->saved_data["smoothing"].toDouble();
    const auto classes = static_cast<double>(context->saved_data["classes"].toInt());
    const auto upstream = full_tensor(gradients[0]).masked_fill(saved[4], 0).unsqueeze(1);
    const LogitGradient terms{
        .logits = logits,
        .top = top,
        .scales = upstream / mass,
        .upstream = upstream,
        .smoothing_share = smoothing / classes,
        .columns = places.clamp_min(0),
        .at_targets = (upstream * (smoothing - 1)).masked_fill_(places.lt(0), 0)};
    return {kernel_table().logit_gradient(logits.device(), terms), {}, {}, {}};
  }
};

at::Tensor shard_losses(const at::Tensor& logits, const at::Tensor& targets, const Classes& classes,
                        const CrossEntropyOptions& options) {
  const auto ignored = targets.eq(options.ignore_index);
  if (targets.is_cpu()) {
    const auto wrong =
        targets.masked_select((targets.lt(0) | targets.ge(classes.total)) & ~ignored);
    TORCH_CHECK_INDEX(wrong.numel() == 0, "cross_entropy: target ", wrong[0].item<int64_t>(),
                      " is out of range for ", classes.total, " classes.");
  } else {
    at::_assert_async((targets.ge(0) | ignored).all(), "cross_entropy: a target is negative.");
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return RowLosses::apply(logits.reshape({targets.numel(), logits.size(-1)}),
                          targets.to(at::kLong).masked_fill(ignored, -1).flatten(), &classes,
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
  TESSERA_CHECK(
      logits.dim() > 0 && logits.size(-1) > 0 &&
          targets.sizes() == logits.sizes().slice(0, logits.dim() - 1),
      "cross_entropy: logits [..., classes] need targets [...], but the shapes are {} and {}.",
      logits.sizes().vec(), targets.sizes().vec());
  TESSERA_CHECK(at::isIntegralType(targets.scalar_type(), false),
                "cross_entropy: targets must be integers, not {}.",
                c10::toString(targets.scalar_type()));
  TESSERA_CHECK(options.label_smoothing >= 0 && options.label_smoothing <= 1,
                "cross_entropy: label_smoothing must be between 0 and 1, not {}.",
                options.label_smoothing);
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
